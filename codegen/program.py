"""A function as the emitted C sees it: arguments, constants, a planned workspace and a list of kernel calls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.limits import Limit
from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import Dimension, Shape, Size, is_open

WORKSPACE_ALIGNMENT = 64
MOST_SIDE_BY_SIDE = 8  # calls on a GPU


@dataclass(frozen=True)
class Port:
    """An input or output, as the manifest states it."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string names a run-time dimension
    strides: tuple[int | str, ...] | None = None
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None
    aliases: tuple[str, ...] | None = None  # a signature's names for it
    role: Literal["size", "state"] | None = None  # of an output that reports a dimension, or that is read too
    default: int | None = None  # of an input that Python and commands may leave out: the seed

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *(self.aliases or ()))

    @classmethod
    def of(cls, tensor: Tensor, name: str, strides: Shape | None = None, aliases: tuple[str, ...] = ()) -> "Port":
        port = cls(name, tensor.dtype, _stated(tensor.shape), strides and _stated(strides), aliases=aliases or None)
        if (quant := tensor.quant) is None:
            return port
        if quant.axis is None:
            return replace(port, scale=float(quant.scale), zero_point=quant.zero_point)
        return replace(port, scale=quant.scales, zero_point=quant.zero_points)


@dataclass(frozen=True)
class StatePart:
    """A tensor within the state buffer."""

    input: Port
    output: str  # the name of what takes its place
    offset: int  # in bytes


def _stated(sizes: Shape) -> tuple[int | str, ...]:
    return tuple(str(size) if is_open(size) else size for size in sizes)


def derived_sizes(ports: Iterable[Port], dims: Sequence[str]) -> dict[str, Size]:
    """The ports' sizes and strides that are worked out from dimensions, by their text."""
    sizes = (size for port in ports for size in (*port.shape, *(port.strides or ())))
    return {size: parsed(size) for size in sizes if isinstance(size, str) and size not in dims}


def input_ports(graph: Graph) -> list[Port]:
    strides, aliases = graph.calling.strides, graph.calling.inputs
    stated = (replace(x, shape=graph.calling.stated_shape(x)) for x in graph.inputs)
    ports = [Port.of(x, x.name, strides.get(x.name), aliases.get(x.name, ())) for x in stated]
    return [replace(port, default=0) if port.name == graph.calling.seed else port for port in ports]


def output_ports(graph: Graph) -> list[Port]:
    strides, aliases = graph.calling.strides, graph.calling.outputs
    ports = [Port.of(y, name, strides.get(name), aliases.get(name, ())) for name, y in graph.outputs.items()]
    measured = {each.name for each in measured_dimensions(graph)}
    return [replace(port, role="size") if port.name in measured else port for port in ports]


def measured_dimensions(graph: Graph) -> list[Dimension]:
    """Those that the call reports."""
    return [each for node in graph.nodes if (each := node.op.defines) and each.name in graph.outputs]


@dataclass(frozen=True)
class Pointer:
    """A byte offset into the function's index-th input, output or constant, its workspace, or a worker's scratch."""

    space: Literal["input", "output", "constant", "workspace", "scratch"]
    index: int = 0
    offset: Size = 0


@dataclass(frozen=True)
class Call:
    """One kernel over all its tasks."""

    layers: tuple[str, ...]  # the model's own names for what it computes
    kernel: Kernel
    arguments: tuple[Pointer | Size, ...]
    tasks: Size
    grain: int  # no range may be shorter, and multiples of it waste nothing
    steps: Size  # multiply-adds or elements, which decide whether threads pay
    bytes_moved: Size = 0
    beside_previous: bool = False  # a GPU may run it at the same time as the calls since the last without this
    # In a program for tuning, a rival runs in its place while the harness's choice number `selector` is its `option`.
    rivals: tuple["Call", ...] = ()
    selector: int = 0
    option: int = 0


@dataclass(frozen=True)
class SetupCall:
    """Once-a-call scalar work in written C, compiled without FMA contraction: `int32_t f(pointers..., sizes...)`.

    It returns 0 or a status. Set-ups run before every kernel that writes an output.
    """

    layers: tuple[str, ...]
    parameters: str
    body: str
    arguments: tuple[Pointer | Size, ...]
    defines: str = ""  # the dimension that then takes the value of the int64 at its last pointer


@dataclass(frozen=True)
class Stage:
    """One call of a banded chain. Each tuple has one entry for each band."""

    call: Call  # scratch pointers are for band 0, before shifting
    ranges: tuple[tuple[int, int], ...]  # the tasks whose results the band needs
    resumes: tuple[int, ...]  # where the range starts if the same worker has just run the band before
    shifts: tuple[tuple[int, ...], ...]  # bytes to add to each argument
    carries: tuple[tuple[int, int, int], ...]  # on resuming, first memmove scratch (to, from, bytes)
    rivals: tuple["Stage", ...] = ()  # of its call's rivals, with the same shifts and carries

    @classmethod
    def without_scratch(cls, call: Call, ranges: Sequence[tuple[int, int]]) -> "Stage":
        """Its pointers are the same in every band, and no band needs another's results."""
        shifts, carries = ((0,) * len(call.arguments),) * len(ranges), ((0, 0, 0),) * len(ranges)
        return cls(call, tuple(ranges), tuple(begin for begin, _ in ranges), shifts, carries)


@dataclass(frozen=True)
class Bands:
    """Kernels that run in turn over each band of rows, so that what lies between them stays in a worker's scratch."""

    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Read:
    """Row r of a stage reads `extent` lines of an earlier stage's result, from r * stride - above on."""

    stage: int
    stride: int
    extent: int
    above: Size


@dataclass(frozen=True)
class Held:
    """A stage's result in the scratch. The fields are those of `chain_stage` in open_bands.c."""

    lines: Size = 0
    lines_in_row: int = 1
    line_bytes: Size = 0
    rate: int = 1
    per_rows: int = 1
    slack: int = 0
    slot: int = 0


@dataclass(frozen=True)
class OpenStage:
    call: Call  # the index of a scratch pointer is the stage whose result it is
    first_task: Size
    tasks_in_row: Size
    rows: Size
    unit: int
    held: Held
    reads: tuple[Read, ...]


@dataclass(frozen=True)
class OpenBands:
    """A chain whose bands each call works out: of about `budget` bytes, or none if all fits in `room`."""

    stages: tuple[OpenStage, ...]
    images: Size
    budget: int
    room: int


@dataclass(frozen=True)
class Repeat:
    """Steps that run up to `count` times, while the byte at `flag`, if there is one, has the truth of `wanted`."""

    layers: tuple[str, ...]
    counter: str  # a dimension that counts the passes from 0, or empty for a branch
    count: Size
    flag: Pointer | None
    wanted: bool
    steps: tuple["Step", ...]


Step = Call | SetupCall | Bands | OpenBands | Repeat


def every_step(steps: Iterable[Step]) -> Iterator[Step]:
    """In order, also those that are repeated."""
    for step in steps:
        yield step
        yield from every_step(step.steps if isinstance(step, Repeat) else ())


@dataclass
class Function:
    name: str  # empty for a model's main function (NAME_run), else a table's or signature's (NAME_name_run)
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    constants: list[np.ndarray] = field(default_factory=list)  # each is emitted on a 64-byte boundary
    workspace_bytes: Size = 0  # shared by all workers; a multiple of the alignment
    scratch_bytes: int = 0  # for each worker, after the shared part; a multiple of the alignment
    dims: list[str] = field(default_factory=list)
    limits: Sequence[Limit] = ()  # checked before anything else
    blocks: list["Block"] = field(default_factory=list)
    alias: str | None = None  # the name of the signature that became NAME_run
    definitions: dict[str, Size] = field(default_factory=dict)  # further dimensions, each worked out once a call
    states: tuple[StatePart, ...] = ()
    bounds: Sequence[Dimension] = ()  # of the dimensions that the ports name
    fullest_layers: tuple[str, ...] = ()  # of the step that needs most of the workspace

    @property
    def inner_dims(self) -> list[str]:
        """The dimensions that the function gives values itself."""
        steps = [*every_step(self.steps)]
        names = [step.defines for step in steps if isinstance(step, SetupCall)]
        names += [s.counter for s in steps if isinstance(s, Repeat)]
        return [*self.definitions, *dict.fromkeys(filter(None, names))]

    @property
    def calls(self) -> list[Call]:
        """Every kernel call in order, also those within bands."""
        calls = []
        for step in every_step(self.steps):
            if isinstance(step, Bands | OpenBands):
                calls += [stage.call for stage in step.stages]
            elif isinstance(step, Call):
                calls.append(step)
        return calls

    @property
    def calls_and_rivals(self) -> list[Call]:
        return [each for call in self.calls for each in (call, *call.rivals)]

    @property
    def has_rivals(self) -> bool:
        return any(call.rivals for call in self.calls)


@dataclass(frozen=True)
class Block:
    """A tensor's place in the workspace, from the step that first writes it to the last that reads it."""

    name: str
    offset: int
    size: int
    first_step: int
    last_step: int
    is_scratch: bool = False  # of a chain of bands; each further thread has one more
