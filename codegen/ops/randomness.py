"""Random numbers as a function of a seed, a stream and each element's position, so that no state is kept.

The generator is Threefry-2x32 with 20 rounds. It only adds and rotates 32-bit words, which every vector unit can.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.codegen.graph import Node
from opkiln.codegen.ops import approximations
from opkiln.codegen.ops.base import Elementwise
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names
from opkiln.schedules.problems import Expr

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_FRACTION_BITS = 24  # all that a float32 below 1 holds


def _threefry(counter: tuple[Any, Any], key: tuple[Any, Any], word: Callable[[int], Any], named: Callable) -> Any:
    """Of arrays or of expressions. The tests hold it to the published answers."""
    keys = (*key, named(key[0] ^ key[1] ^ word(_PARITY)))
    a, b = named(counter[0] + keys[0]), named(counter[1] + keys[1])
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            a = named(a + b)
            b = named((b << word(rotation) | b >> word(32 - rotation)) ^ a)
        a, b = named(a + keys[block % 3]), named(b + keys[(block + 1) % 3] + word(block))
    return a, b


class RandomBits(Elementwise, key="RandomBits"):
    """(position, stream, seed) -> 64 bits. The first two are the int32 counter, and the int64 seed is the key."""

    dtype = DType.uint64

    def reference(self, node: Node, position: np.ndarray, stream: np.ndarray, seed: np.ndarray) -> np.ndarray:
        first, second, low, high = (x.astype(np.uint32) for x in (position, stream, seed, seed >> 32))
        a, b = _threefry((first, second), (low, high), np.uint32, np.asarray)
        return a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32)

    def expression(self, position: Expr, stream: Expr, seed: Expr) -> Expr:
        names = Names()
        words = (position, stream, seed, seed >> tirx.const(32, "int64"))
        first, second, low, high = (names.add(x.astype("uint32")) for x in words)
        a, b = _threefry((first, second), (low, high), lambda value: tirx.const(value, "uint32"), names.add)
        return names.around(a.astype("uint64") | b.astype("uint64") << tirx.const(32, "uint64"))


class Fraction(Elementwise, key="Fraction(word)"):
    """A float32 in [0, 1), exactly, from the top of the low or the high word of 64 bits."""

    word: int = 0
    dtype = DType.float32

    def reference(self, node: Node, bits: np.ndarray) -> np.ndarray:
        return (bits >> np.uint64(32 * self.word)).astype(np.uint32) // 2 ** (32 - _FRACTION_BITS) / 2**_FRACTION_BITS

    def expression(self, bits: Expr) -> Expr:
        word = (bits >> tirx.const(32, "uint64") if self.word else bits).astype("uint32")
        top = (word >> tirx.const(32 - _FRACTION_BITS, "uint32")).astype("int32")
        return top.astype("float32") * approximations.real(2**-_FRACTION_BITS)


class Gaussian(Elementwise, key="Gaussian"):
    """Two independent fractions -> a standard normal number, by Box and Muller's method over half a turn."""

    def reference(self, node: Node, radial: np.ndarray, angular: np.ndarray) -> np.ndarray:
        return np.sqrt(-2 * np.log1p(-radial.astype(np.float64))) * np.sin(np.pi * (angular.astype(np.float64) - 0.5))

    def expression(self, radial: Expr, angular: Expr) -> Expr:
        real = approximations.real
        radius = tirx.sqrt(approximations.log1p(radial * real(-1)) * real(-2))
        return radius * approximations.small_sine((angular - real(0.5)) * real(math.pi))
