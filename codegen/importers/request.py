"""What the user asks of a source's sizes, inputs and outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from opkiln.codegen.importers.cuts import Cut
from opkiln.codegen.importers.frames import Frame
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import MAX_ELEMENTS

StatedShape = tuple[int | str, ...]  # a string names a dimension


@dataclass(frozen=True)
class SizeRequest:
    shapes: Mapping[str, StatedShape] = field(default_factory=dict)  # by input
    dims: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the least and the most of each that stays open
    data_limit: int | None = None  # the bound of a size that depends on data, where the graph gives none
    states: Mapping[str, str] = field(default_factory=dict)  # from a pattern of inputs to one of outputs
    cut: Cut = field(default_factory=Cut)
    frames: Mapping[str, Frame] = field(default_factory=dict)  # by the input that each takes the place of

    def __post_init__(self) -> None:
        for name, (least, most) in self.dims.items():
            if not 0 <= least <= most <= MAX_ELEMENTS:
                raise InvalidArgument(
                    f"the bounds {least}..{most} of the dimension {name!r} must be in order, from 0 to below 2^31"
                )
        if self.data_limit is not None and not 1 <= self.data_limit <= MAX_ELEMENTS:
            raise InvalidArgument(f"the data limit must be from 1 to below 2^31, not {self.data_limit}")

    def after_cut(self, dropped: Collection[str]) -> "SizeRequest":
        """For the model that the cut has left, which lacks these inputs."""
        shapes = {name: shape for name, shape in self.shapes.items() if name not in dropped}
        return replace(self, shapes=shapes, cut=Cut())

    def fixed_shapes(self, source: str) -> dict[str, tuple[int, ...]]:
        """For a source that is no model, and so states its own open sizes."""
        names = [size for shape in self.shapes.values() for size in shape if isinstance(size, str)]
        if names or self.dims or self.data_limit or self.states:
            raise InvalidArgument(
                f"--dim, --data-limit, --state and names in --shape are for models; leave them out for {source}"
            )
        if self.cut or self.frames:
            raise InvalidArgument(f"--outputs, --inputs-at and --input are for models; leave them out for {source}")
        return {name: tuple(map(int, shape)) for name, shape in self.shapes.items()}
