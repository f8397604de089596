"""Times the operator, which has no schedule, beside its numpy reference, and then the model around it."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from cost_volume import cost_volume, cost_volume_in_numpy
from make_model import stereo_model

import opkiln


def milliseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=200)) * 1e3


rng = np.random.default_rng(0)
features = rng.normal(size=(2, 1, 32, 48, 80)).astype(np.float32)  # as in the model
compiled, reference = (partial(each, *features, disparities=24) for each in (cost_volume, cost_volume_in_numpy))
np.testing.assert_allclose(compiled(), reference(), rtol=1e-5)
ours, theirs = milliseconds(compiled), milliseconds(reference)
print(f"CostVolume: {ours:.2f} ms, and {theirs:.2f} ms in numpy: {theirs / ours:.1f}x")

images = rng.normal(size=(2, 1, 3, 96, 160)).astype(np.float32)
print(f"The whole model: {milliseconds(partial(opkiln.build(stereo_model()), *images)):.2f} ms")
