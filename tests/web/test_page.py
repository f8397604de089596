"""examples/web in headless Chromium."""

import base64
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.browser import posted_by
from support.needs import SHARED
from support.onnx_models import in_onnx_runtime, model_of, weights

EXAMPLE = Path(__file__).parents[2] / "examples/web"


def stand_in(folder):
    """A network with the real one's interface, a picture, and its mask."""
    model = model_of(
        """(float[1, 24, 40, 3] input_1) => (float[1, 1, 24, 40] activation_10) {
            planes = Transpose<perm = [0, 3, 1, 2]>(input_1)
            features = Conv<pads = [1, 1, 1, 1]>(planes, first)
            logits = Conv(features, last)
            activation_10 = Sigmoid(logits)
        }""",
        first=weights(8, 3, 3, 3),
        last=weights(1, 8, 1, 1),
    )
    onnx.save(model, folder / "model.onnx")
    picture = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    (mask,) = in_onnx_runtime(model, {"input_1": np.float32(picture[None] / 255)}).values()
    return folder / "model.onnx", picture, mask


def selfie(_):
    case = SHARED / "models/selfie_segmentation"
    (image,), (mask,) = (np.load(case / name).values() for name in ("inputs.npz", "expected.npz"))
    return case / "model.tflite", np.rint(image[0] * 255).astype(np.uint8), mask


@pytest.mark.needs("make", "chromium", "wasm32")
@pytest.mark.parametrize("subject", [stand_in, pytest.param(selfie, marks=pytest.mark.shared)])
def test_the_page_cuts_out_what_the_network_finds(subject, tmp_path, monkeypatch):
    (model, picture, mask), site = subject(tmp_path), tmp_path / "site"
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run(["make", "-C", EXAMPLE, "site", f"OUT={tmp_path}", f"MODEL={model}"], check=True)
    Image.fromarray(picture).save(site / "picture.png")
    shutil.copy(Path(__file__).with_name("visitor.html"), site)

    seen = posted_by(site, "visitor.html", tmp_path / "browser")
    assert "failure" not in seen, seen["failure"]
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(seen["result"].partition(",")[2]))))
    mask = mask.reshape(picture.shape[:2])
    assert 0.05 < (mask > 0.5).mean() < 0.95
    np.testing.assert_allclose(shown[..., 3] / 255, mask, atol=0.01)
    np.testing.assert_array_equal(shown[shown[..., 3] == 255, :3], picture[shown[..., 3] == 255])
    share, variant = re.fullmatch(r"People cover (\d+)% .* ms on (.*)\)\.", seen["status"]).groups()
    assert int(share) == pytest.approx(100 * (mask > 0.5).mean(), abs=1)
    assert seen["variants"] == [variant, "wasm32-simd128"] and variant == "wasm32-relaxed"
    assert seen["refusal"].startswith("That did not work") and "answered 404" in seen["missing"]
