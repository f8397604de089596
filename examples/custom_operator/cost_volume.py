"""The cost volume of stereo networks: how far each left pixel's features are from the right's, at each disparity."""

import numpy as np
from tvm import te

import opkiln


@opkiln.operator(onnx="stereo::CostVolume")
def cost_volume(left, right, *, disparities):
    batch, channels, height, width = left.shape
    c = te.reduce_axis((0, channels), "c")

    def distance(n, d, y, x):
        return te.sum(te.abs(left[n, c, y, x] - te.if_then_else(x >= d, right[n, c, y, x - d], 0.0)), c)

    sums = te.compute((batch, disparities, height, width), distance, "sums")
    return te.compute(sums.shape, lambda *i: sums[i] / channels, "means")


@cost_volume.reference
def cost_volume_in_numpy(left, right, *, disparities):
    padded, width = np.pad(right, [(0, 0), (0, 0), (0, 0), (disparities, 0)]), left.shape[3]
    shifted = (padded[..., disparities - d :][..., :width] for d in range(disparities))
    return np.stack([np.abs(left - each).mean(axis=1) for each in shifted], axis=1)
