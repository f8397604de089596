"""A part of a model between named tensors, in terms that both formats share."""

import difflib
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opkiln.errors import InvalidArgument


@dataclass(frozen=True)
class Cut:
    inputs: tuple[str, ...] = ()  # the model's own stay where the part still reads them
    outputs: tuple[str, ...] = ()  # none keeps the model's own

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    def resolved(self, known: Collection[str]) -> "Cut":
        """With names among the model's inputs and computed tensors."""
        return Cut(_resolved("--inputs-at", self.inputs, known), _resolved("--outputs", self.outputs, known))


class Wiring(NamedTuple):
    """A layer's tensors, by whatever its format knows them by."""

    reads: Sequence[Hashable]
    writes: Sequence[Hashable]


def _resolved(flag: str, pieces: Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """A name that holds commas comes from the command line in pieces."""
    names = []
    while pieces:
        count = next((n for n in range(1, len(pieces) + 1) if ",".join(pieces[:n]) in known), None)
        if count is None:
            alike = difflib.get_close_matches(pieces[0], known) or list(known)[-3:]
            raise InvalidArgument(
                f"{flag} names {pieces[0]!r}, which the model neither takes nor computes; "
                f"give a tensor's name, such as {' or '.join(map(repr, alike))}"
            )
        names.append(",".join(pieces[:count]))
        pieces = pieces[count:]
    return tuple(dict.fromkeys(names))


def leading_to(layers: Sequence[Wiring], wanted: Iterable[Hashable], given: Collection[Hashable] = ()) -> set[int]:
    """The places of the layers that are needed to make the wanted tensors from the given ones."""
    makers = defaultdict(list)
    for place, layer in enumerate(layers):
        for tensor in layer.writes:
            makers[tensor].append(place)
    needed, waiting = set[int](), list(wanted)
    while waiting:
        for place in () if (tensor := waiting.pop()) in given else makers.pop(tensor, ()):
            needed.add(place)
            waiting += layers[place].reads
    return needed


def _following(layers: Sequence[Wiring], tensors: Iterable[Hashable]) -> set[int]:
    return leading_to([Wiring(layer.writes, layer.reads) for layer in layers], tensors)


def check_read(names: Iterable[str], read: Collection[str]) -> None:
    if idle := [name for name in names if name not in read]:
        raise InvalidArgument(f"--inputs-at names {idle[0]!r}, which no output then depends on; leave it out")


def advice(layers: Sequence[Wiring], whole: Wiring, refused: Collection[Hashable], name: Callable[[Any], str]) -> str:
    """The flags that leave out the layers which write the `refused` tensors. `whole` is the model as one layer."""
    blocked = {place for place, layer in enumerate(layers) if any(y in refused for y in layer.writes)}
    before = leading_to(layers, refused)
    after = blocked | _following(layers, refused)
    computed = _following(layers, whole.reads)  # what follows from constants alone needs no place in a cut

    def made(places: set[int]) -> list[Hashable]:
        return [y for place in sorted(places) for y in layers[place].writes]

    def read(places: set[int]) -> set[Hashable]:
        return {x for place in places for x in layers[place].reads}

    read_after, read_later = read(after) | set(whole.writes), read(set(range(len(layers))) - before)
    ends = [y for y in made(computed - after) if y in read_after] if blocked else []
    starts = [y for y in made(before & (computed | blocked)) if y in read_later]
    # An output of the model that a refused layer makes stays its output, so it has to be given.
    starts += [y for y in made(blocked) if starts and y in whole.writes and y not in starts]
    lines = [f"to compile what comes before, pass {_flag('--outputs', map(name, ends))}"] if ends else []
    lines += [f"to compile what comes after, pass {_flag('--inputs-at', map(name, starts))}"] if starts else []
    return "\n".join(lines)


def _flag(flag: str, names: Iterable[str]) -> str:
    value = ",".join(names)
    return flag + ("=" if value.startswith("-") else " ") + shlex.quote(value)
