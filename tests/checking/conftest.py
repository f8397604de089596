from dataclasses import dataclass

import pytest
from support.tflite_cases import Maker

from opkiln.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def line(self, start):
        (line,) = [line for line in self.out.splitlines() if line.strip().startswith(start)]
        return line


@pytest.fixture
def opkiln(capsys, monkeypatch):
    monkeypatch.delenv("REPEAT", raising=False)

    def run(*arguments):
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def network(tmp_path):
    """Writes a model of the layers stem, swish, head and pool, in the given type."""

    def write(dtype):
        f, window = Maker(dtype), {"StrideH": 1, "StrideW": 1}
        inputs = [f.x(1, 6, 6, 4), f.weights(8, 1, 1, 4), f.bias(8)]
        x = f.add("CONV_2D", inputs, "Conv2DOptions", name="stem", FusedActivationFunction=3, **window)
        x = f.add("HARD_SWISH", [x], name="swish")
        inputs = [x, f.weights(1, 3, 3, 8, axis=3), f.bias(8)]
        x = f.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", name="head", **window)
        f.add("MEAN", [x, f.constant([1, 2])], "ReducerOptions", name="pool")
        return f.save(tmp_path / f"{dtype} network.tflite")

    return write


@pytest.fixture
def operator_list(tmp_path):
    def write(text):
        path = tmp_path / "ops.toml"
        path.write_text(f"format = 1\n{text}")
        return path

    return write
