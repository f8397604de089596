"""The discrete Fourier transform, as a few rounds of small matrix products."""

import math

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.base import Op, Type, require
from opkiln.codegen.ops.movement import Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.sizes import require_fixed

_LARGEST_RADIX = 32  # a product this deep runs near the machine's peak, and saves four passes of radix 2
_LONGEST_DIRECT = 128  # up to here one product is less work than the three transforms that a prime length needs


class Fourier(Op):
    """[1 or 2, length, signals] -> [2, length, signals]. The first axis has the real and any imaginary parts.

    The inverse is not divided by the length. Any length takes time in proportion to length * log(length).
    """

    inverse: bool = False

    def infer(self, x: Tensor) -> Type:
        require(x.dtype.is_float and x.rank == 3 and x.shape[0] in (1, 2), f"{x} holds no real or complex signals")
        require_fixed("for the length of a Fourier transform", x.shape[1])
        require(x.shape[1] > 0, "a Fourier transform needs at least one sample")
        return Type((2, *x.shape[1:]), x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        signals = np.zeros(x.shape[1:], np.complex128)
        signals.real, signals.imag = x[0], x[1] if len(x) == 2 else 0
        y = np.fft.ifft(signals, axis=0, norm="forward") if self.inverse else np.fft.fft(signals, axis=0)
        return np.stack([y.real, y.imag])

    def expand(self, graph: Graph, node: Node) -> Tensor:
        """One round of Stockham's form, whose results need no reordering at the end."""
        (x,), (_, length, signals) = node.inputs, node.output.shape
        if (radix := _radix(length)) is None:
            return self._by_convolution(graph, x)
        rest, steps = length // radix, np.arange(radix)
        roots = self._roots(np.outer(steps, steps), radix)
        matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, : x.shape[0] * radix]
        y = _product(graph, matrix, graph.add(Reshape((x.shape[0] * radix, rest * signals)), x))
        if rest > 1:
            y = graph.add(Transpose((0, 2, 1, 3)), graph.add(Reshape((2, radix, rest, signals)), y))
            y = _times(graph, y, self._roots(np.outer(np.arange(rest), steps), length))
            y = graph.add(self, graph.add(Reshape((2, rest, radix * signals)), y))
        return graph.add(Reshape(node.output.shape), y)

    def _roots(self, powers: np.ndarray, order: int) -> np.ndarray:
        """Of unity. Those on an axis are exact."""
        roots = np.exp((2j if self.inverse else -2j) * np.pi * (powers % order) / order)
        return np.where(4 * powers % order, roots, roots.round())

    def _by_convolution(self, graph: Graph, x: Tensor) -> Tensor:
        """Bluestein's way: a convolution with a chirp, which may be padded to a power of two."""
        parts, length, _ = x.shape
        padded, chirp = 1 << (2 * length - 2).bit_length(), self._roots(np.arange(length) ** 2, 2 * length)
        taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
        x = _times(graph, graph.add(Pad(((0, 2 - parts), (0, 0), (0, 0))), x), chirp)
        spectrum = graph.add(Fourier(), graph.add(Pad(((0, 0), (0, padded - length), (0, 0))), x))
        y = graph.add(Fourier(inverse=True), _times(graph, spectrum, np.fft.fft(taps) / padded))
        return _times(graph, graph.add(Slice(1, 0, length), y), chirp)


def _radix(length: int) -> int | None:
    """The factor that shares the work most evenly among the fewest rounds."""
    factors = [factor for factor in range(2, _LARGEST_RADIX + 1) if length % factor == 0]
    if not factors:
        return length if length <= _LONGEST_DIRECT else None
    even = length ** (1 / math.ceil(math.log2(length) / math.log2(_LARGEST_RADIX)))
    return min(factors, key=lambda factor: abs(factor - even))


def _product(graph: Graph, matrix: np.ndarray, x: Tensor) -> Tensor:
    if x.dtype == "float32":
        return graph.add(MatMul(), constant(matrix, x.dtype), x)
    return graph.add(Reduce("sum", (1,)), graph.add(Mul(), constant(matrix[..., None], x.dtype), x))


def _times(graph: Graph, x: Tensor, factors: np.ndarray) -> Tensor:
    """Complex signals times complex constants, which all signals share."""
    swapped, factors = graph.add(Slice(0, 1, 2, -1), x), factors[..., None]
    straight = graph.add(Mul(), x, constant(factors.real[None], x.dtype))
    return graph.add(Add(), straight, graph.add(Mul(), swapped, constant([-factors.imag, factors.imag], x.dtype)))
