"""Ties a model's outputs to the next call's inputs, as `--state` asks."""

import re
from collections.abc import Mapping
from dataclasses import replace

from opkiln.codegen.graph import Graph, State, Tensor
from opkiln.codegen.ops.base import require
from opkiln.schedules.sizes import Size, is_open


def with_states(graph: Graph, patterns: Mapping[str, str]) -> Graph:
    """`patterns` has an output for each input. One * may stand for the same text on both sides."""
    inputs, states = {x.name: x for x in graph.inputs}, {state.input: state for state in graph.calling.states}
    for left, right in patterns.items():
        flag = f"--state {left}={right}"
        require(left.count("*") == right.count("*") <= 1, f"{flag} must have one * on each side, or none")
        pattern = re.compile(re.escape(left).replace(r"\*", "(.*)"), re.DOTALL)
        pairs = {
            found[0]: right.replace("*", "".join(found.groups())) for x in inputs if (found := pattern.fullmatch(x))
        }
        require(pairs, f"{flag} names no input; the inputs are {_some(inputs)}")
        # A decoder's inputs may hold more than it gives back, such as the keys of cross-attention.
        pairs = {x: y for x, y in pairs.items() if y in graph.outputs}
        require(pairs, f"{flag} names no output; the outputs are {_some(graph.outputs)}")
        for x, y in pairs.items():
            require(states.setdefault(x, State(x, y)).output == y, f"{flag} ties {x!r} to a second output")
    outputs = [state.output for state in states.values()]
    require(len(set(outputs)) == len(outputs), "--state ties one output to two inputs; give each its own")
    following: dict[Size, Size] = {}
    for state in states.values():
        read = inputs[state.input]
        _check_fit(replace(read, shape=graph.calling.stated_shape(read)), graph.outputs[state.output], following)
    return replace(graph, calling=replace(graph.calling, states=tuple(states.values())))


def _check_fit(x: Tensor, y: Tensor, following: dict[Size, Size]) -> None:
    """`following` collects what each open extent is in the next call."""
    what = f"the output {y} cannot be the next call's input {x}"
    require((x.dtype, x.quant, x.rank) == (y.dtype, y.quant, y.rank), f"{what}: their types, scales or ranks differ")
    for axis, (old, new) in enumerate(zip(x.shape, y.shape, strict=True)):
        require(is_open(old) or old == new, f"{what}: axis {axis} changes, so keep it open with --dim")
        if is_open(old):
            require(following.setdefault(old, new) == new, f"{what}: another state makes {old} {following[old]}")


def _some(names: Mapping[str, object]) -> str:
    return ", ".join(map(repr, [*names][:8])) + ", ..." * (len(names) > 8)
