import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples/detector"
CUP = 41


@pytest.mark.shared
@pytest.mark.needs("make")
def test_the_detector_finds_a_cup_where_the_network_sees_it(tmp_path, monkeypatch):
    case = Path(os.environ["OPKILN_SHARED"], "models/fastestdet")
    (image,), (head,) = (np.load(case / name).values() for name in ("inputs.npz", "expected.npz"))
    Image.fromarray(np.rint(image[0, ::-1].transpose(1, 2, 0) * 255).astype(np.uint8)).save(tmp_path / "cup.png")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    files = [f"OUT={tmp_path}", f"MODEL={case}/model.onnx", f"PICTURE={tmp_path}/cup.png"]
    done = subprocess.run(["make", "-C", EXAMPLE, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = [[*map(float, re.findall(r"-?[\d.]+", line))] for line in re.findall(r"  class .*", done.stdout)]

    scores = head[0, 0] * head[0, 5 + CUP]
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    centre = (np.array([column, row]) + np.tanh(head[0, 1:3, row, column])) / scores.shape
    half = 0.5 / (1 + np.exp(-head[0, 3:5, row, column]))
    ((score, *corners),) = [numbers for kind, *numbers in found if kind == CUP]  # its neighbours are suppressed
    assert (scores > 0.4).sum() > 1 and score == pytest.approx(scores.max(), abs=0.01)
    np.testing.assert_allclose(corners, np.concatenate([centre - half, centre + half]) * image.shape[-1], atol=1)
