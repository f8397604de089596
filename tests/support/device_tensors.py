"""A tensor library as small as DLPack allows, in the memory of the fibers' device."""

import ctypes

import numpy as np

from opkiln.runtime.dlpack import tensor_in
from opkiln.targets.cuda_driver import Stream, open_device

float32, int32 = np.float32, np.int32


class Tensor:
    """numpy makes the capsule, so its layout is not this project's own idea of it."""

    def __init__(self, array, device=0):
        self.array, self.device, self.streams = array, device, []

    def __getitem__(self, index):
        return Tensor(self.array[index], self.device)

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        tensor_in(capsule).device_type = 2
        return capsule


def from_numpy(values):
    with open_device().current():
        stream = Stream(open_device())
        address = stream.buffer("tensor", values.nbytes)
        stream.upload(address, values.ctypes.data, values.nbytes)
        stream.download(address, 0)
    memory = (ctypes.c_char * values.nbytes).from_address(address)
    return Tensor(np.ndarray(values.shape, values.dtype, memory))


def empty(shape, dtype, device):
    return from_numpy(np.zeros(shape, dtype))
