import os

import numpy as np
import pytest
from support.core_operators import BYTE_TYPES, poisoned, random_array, random_quantization

import opkiln
from opkiln import ops
from opkiln.cli import main


def assert_hardswish(y, x, alpha, beta):
    real = x * np.clip(x.astype(np.float64) * np.float32(alpha) + np.float32(beta), 0, 1)
    assert y.dtype == np.float32
    assert (np.abs(y - real) <= 1e-6 * np.maximum(1, np.abs(x)) * max(1, abs(beta))).all(), (
        f"{x.shape} {alpha=} {beta=}"
    )


def test_random_shapes_and_parameters(rng):
    for length in range(1, 140):
        x = random_array(rng, (*rng.integers(1, 3, length % 3), length), "float32") * np.float32(
            10.0 ** (length % 3 - 1)
        )
        alpha, beta = rng.uniform(0.01, 2), rng.uniform(-3, 3)
        assert_hardswish(ops.hardswish(x, alpha, beta, out=poisoned(x.shape, "float32")), x, alpha, beta)


def test_the_defaults_are_tengines():
    np.testing.assert_allclose(ops.hardswish(np.float32([-2.5, 1, 2.5])), [0, 0.7, 2.5], atol=1e-6)


def test_nan_and_infinities():
    y = ops.hardswish(np.tile(np.float32([np.nan, -np.inf, np.inf]), 23))
    np.testing.assert_array_equal(y, np.tile([np.nan, np.nan, np.inf], 23))


@pytest.mark.parametrize("dtype", BYTE_TYPES)
def test_every_byte_is_the_rounded_real_result(rng, dtype):
    limits = np.iinfo(dtype)
    for length in (3, 16, 31, 256, 700):
        q = random_quantization(rng, dtype, "input", "output")
        q |= {name: float(np.float32(q[name] / 40)) for name in ("input_scale", "output_scale")}
        x = np.resize(rng.permutation(256), length).astype(dtype)
        real = (x.astype(int) - q["input_zero_point"]) * q["input_scale"]
        levels = np.rint(real * np.clip(real / 6 + 0.5, 0, 1) / q["output_scale"]) + q["output_zero_point"]
        y = ops.hardswish(x, 1 / 6, **q, out=poisoned(length, dtype))
        np.testing.assert_array_equal(y, levels.clip(limits.min, limits.max), str(q))


def test_raw_files_through_a_function_that_is_prepared_once(rng, tmp_path, capsys):
    source, folder = tmp_path / "ops.toml", tmp_path / "module"
    source.write_text('format = 1\n[ops.h]\nop = "hardswish"\nshape = [1, 4, 200, 200]\n')
    x = random_array(rng, (1, 4, 200, 200), "float32")
    x.astype("<f4").tofile(tmp_path / "x.bin")
    assert main(["build", str(source), "-o", str(folder)]) == 0
    run = ["run", str(folder), "--inputs", str(tmp_path / "x.bin"), "--outputs", str(tmp_path / "y.bin")]
    for _ in range(int(os.environ.get("REPEAT", "1"))):
        assert main(run) == 0
    assert_hardswish(np.fromfile(tmp_path / "y.bin", "<f4").reshape(x.shape), x, 0.2, 0.5)
    x.ravel()[1:].tofile(tmp_path / "x.bin")
    assert main(run) == 2
    assert "x.bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "keywords", "message"),
    [
        *(("float32", {"alpha": alpha}, "alpha must be") for alpha in (0, -1, np.inf, np.nan, 1e39, 1e-50, None)),
        *(("float32", {"beta": beta}, "beta must be") for beta in (np.inf, -np.inf, np.nan, 10**400)),
        ("float32", {"input_scale": 1}, "leave them out for float32"),
        ("int8", {"input_scale": 1}, "output_scale is needed"),
        ("int8", {"input_scale": 0, "output_scale": 1}, "input_scale must be a positive normal"),
        ("uint8", {"input_scale": 1, "output_scale": 1, "output_zero_point": -1}, "from 0 to 255"),
    ],
)
def test_invalid_keywords_leave_the_output_alone(dtype, keywords, message):
    out = poisoned(4, dtype)
    with pytest.raises(opkiln.Error, match=message):
        ops.hardswish(np.zeros(4, dtype), out=out, **keywords)
    np.testing.assert_array_equal(out, poisoned(4, dtype))
