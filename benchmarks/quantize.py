"""`opkiln.quantize` beside ONNX Runtime's `quantize_static`: the speed, and the distance from the float model.

    python benchmarks/quantize.py MODELS/mobilenet_v3_small_f32

The folder has model.onnx, which takes NCHW images from -1 to 1. The inputs are seeded crops, mirror images and changes
of contrast of the pictures in the inputs.npz of that folder and of its neighbours. Half of the pictures calibrate, and
the other half judge. The exit status is 1 unless opkiln's model is faster than float and no further from it.
"""

import argparse
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import quantization
from PIL import Image

import opkiln
from opkiln.checking.peers import onnx_runtime
from opkiln.checking.timing import take_turns
from opkiln.reports.columns import in_columns

SAMPLES = 48  # of each kind


def pictures_beside(folder):
    """Colour pictures of at least 96 pixels. Models that share one count once."""
    found = {}
    for file in sorted(folder.parent.glob("*/inputs.npz")):
        for array in np.load(file).values():
            if array.ndim != 4:
                continue
            pixels = (array[0].transpose(1, 2, 0) if array.shape[1] == 3 else array[0]).astype(np.float32)
            if pixels.shape[2] == 3 and min(pixels.shape[:2]) >= 96:
                picture = Image.fromarray(np.uint8((pixels - pixels.min()) / np.ptp(pixels) * 255))
                outline = np.asarray(picture.convert("L").resize((16, 16))).ravel()
                if all(np.corrcoef(outline, other)[0, 1] < 0.9 for other in found):
                    found[tuple(outline)] = picture
    return list(found.values())


def variations(pictures, port, rng):
    for index in range(SAMPLES):
        picture = pictures[index % len(pictures)]
        size = np.array(picture.size) * rng.uniform(0.5, 1)
        corner = (picture.size - size) * rng.random(2)
        crop = np.asarray(picture.resize(port.shape[:1:-1], box=(*corner, *(corner + size))), np.float32) / 127.5 - 1
        crop = crop[:, :: rng.choice([-1, 1])] * rng.uniform(0.8, 1.2) + rng.uniform(-0.1, 0.1)
        yield {port.name: np.ascontiguousarray(crop.clip(-1, 1).transpose(2, 0, 1)[None], np.float32)}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def results(run, samples):
    return np.array([next(iter(run(feeds).values())).ravel() for feeds in samples], np.float64)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    source = parser.parse_args().folder.absolute() / "model.onnx"
    logging.disable(logging.WARNING)
    modules = {"float": opkiln.build(source)}
    (port,), rng = modules["float"].functions[0].inputs, np.random.default_rng(0)
    pictures = pictures_beside(source.parent)
    if len(pictures) < 2:
        parser.error("the folder and its neighbours hold fewer than two different pictures")
    calibration, held_out = (list(variations(pictures[start::2], port, rng)) for start in (0, 1))
    print(f"{SAMPLES} inputs from {len(pictures[::2])} pictures calibrate; {SAMPLES} from {len(pictures[1::2])} judge")

    with tempfile.TemporaryDirectory() as folder:
        names = ("opkiln quantize", "quantize_static, by tensor", "quantize_static, by channel")
        paths = {name: Path(folder, f"model{index}.onnx") for index, name in enumerate(names)}
        opkiln.quantize(source, calibration, paths[names[0]], timing=False)
        for name, per_channel in zip(names[1:], (False, True), strict=True):
            quantization.quantize_static(source, paths[name], Reader(calibration), per_channel=per_channel)
        modules |= {name: opkiln.build(path) for name, path in paths.items()}
        in_peer = {
            name: results(lambda feeds, path=path: onnx_runtime(path, feeds, exact=True).tensors, held_out)
            for name, path in {"float": source, **paths}.items()
        }
    times = take_turns({name: partial(module.run, held_out[0]) for name, module in modules.items()})
    exact, distances = in_peer["float"], {}
    rows = [["model", "us in opkiln", "speed", "distance", "in ONNX Runtime", "same top class"]]
    for name, module in modules.items():
        own = results(module.run, held_out)
        distances[name] = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in (own, in_peer[name])]
        speed, same = times["float"].median / times[name].median, np.mean(own.argmax(1) == exact.argmax(1))
        figures = [f"{times[name].median * 1e6:,.0f}", f"{speed:.2f}x", *(f"{d:.1%}" for d in distances[name])]
        rows.append([name, *figures, f"{same:.0%}"])
    print(*in_columns(rows, range(1, 6)), sep="\n")
    is_nearest = max(distances[names[0]]) <= min(d for name in names[1:] for d in distances[name])
    return 0 if is_nearest and times[names[0]].median < times["float"].median else 1


if __name__ == "__main__":
    sys.exit(main())
