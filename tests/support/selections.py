"""Graphs of the operators that select by rank or by position, with feeds that are full of ties and special values."""

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.functions import Floor
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.movement import Gather, Pad
from opkiln.codegen.ops.positions import LONGEST_TABLE, diagonals
from opkiln.codegen.ops.resampling import Resize, Sampling
from opkiln.codegen.ops.selection import ArgExtreme, TopIndices, is_at


def _values(rng, shape, dtype):
    """The last elements, which lie in a short block, hold both extremes in the first row."""
    if np.dtype(dtype).kind == "f":
        x = rng.choice([*rng.normal(size=150), -0.0, 0.0, 1e-44], shape).astype(dtype)
        special = np.array([np.inf, -np.inf, np.nan, -np.nan], dtype)
    else:
        limits = np.iinfo(dtype)
        x = rng.choice(rng.integers(limits.min + 1, limits.max, 150, dtype), shape)
        special = np.array([limits.max, limits.min], dtype)
    x[0].flat[-2:] = special[:2]
    x[1].flat[rng.integers(0, x[1].size, 8)] = np.resize(special, 8)
    x[2] = np.resize([-0.0, 0.0], x[2].shape) if x.dtype.kind == "f" else special[1]
    return x


def _graph_of(*cases):
    rng, graph, feeds = np.random.default_rng(0), Graph(), {}
    for number, (shape, dtype, *ops) in enumerate(cases):
        graph.inputs.append(x := Tensor(f"x{number}", shape, dtype))
        feeds[x.name] = _values(rng, shape, dtype)
        graph.outputs |= {f"{op} of {x}": graph.add(op, x) for op in ops}
    return graph, feeds


def top_k():
    return _graph_of(
        ((4, 1203), "float32", TopIndices("max", 1, 3), TopIndices("min", 1, 1)),
        ((4, 11, 3), "float32", TopIndices("min", 1, 11), TopIndices("max", 0, 3)),
        ((4, 50), "int64", TopIndices("max", 1, 2)),
        ((4, 4), "float64", TopIndices("max", 1, 4)),
        ((4, 4), "uint64", TopIndices("min", 1, 4)),
        ((4, 4), "uint32", TopIndices("max", 1, 4)),
        ((4, 4), "int8", TopIndices("min", 1, 4)),
    )


def extremes():
    graph, feeds = _graph_of(
        ((4, 2100), "float32", ArgExtreme("max", 1), ArgExtreme("min", 1, last=True)),
        ((4, 2048, 3), "int8", ArgExtreme("max", 1, last=True)),
        ((4, 5, 37), "float32", ArgExtreme("min", 1), ArgExtreme("max", 2, last=True)),
    )
    last = list(graph.outputs.values())[-1]
    graph.outputs |= {"hot": is_at(graph, last, 2, 20), "diagonals": diagonals(graph, last)}
    return graph, feeds


def pads():
    modes = ("edge", "reflect", "symmetric", "wrap")
    return _graph_of(((3, 1, 20), "int16", *(Pad(((11, 1), (0, 2), (3, 0)), mode=mode) for mode in modes)))


def long_tables():
    """Indices and weights that kernels compute, since they would be too long to store."""
    count, steps = LONGEST_TABLE + 5, [(Add(), 0.5), (Mul(), 0.0061), (Clamp(0),), (Sub(), 0.5)]
    graph = Graph([x := Tensor("x", (2 * count,), "float32"), q := Tensor("q", (99,), "int8", Quant.of(1, 3))])
    picks = np.arange(count) + np.repeat([900, 0, 7, -8000, 1], [1, 5000, 5000, count - 10_002, 1])
    graph.outputs = {
        "picked": graph.add(Gather(0), x, constant(picks)),
        "ramp": graph.add(Add(), x, constant(9 - 3 * np.arange(x.size), "float32")),
        "far": constant(2**40 * np.arange(count)[:, None]),
        "nearest": graph.add(Resize((Sampling.by_steps(count, [(Div(), 0.7), (Floor(),)]),)), x),
        "linear": graph.add(Resize((Sampling.by_steps(count, steps, linear=True),)), q),
    }
    rng = np.random.default_rng(0)
    return graph, {"x": rng.random(x.shape, np.float32), "q": rng.integers(-128, 128, q.shape, np.int8)}
