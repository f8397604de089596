"""HTML and SVG as a tree. Only the serialiser writes markup, so a model's names stay text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

WIDTH, HEIGHT = 960, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, WIDTH - 16, 12, HEIGHT - 46


def tag(name: str, *content: Element | str, **attributes: object) -> Element:
    """`class_` stands for class, and `text_anchor` for text-anchor."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if not isinstance(part, str))
    return element


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # the first and the last are its ends
    warp: Callable[[float], float] = float

    @classmethod
    def linear(cls, title: str, low: float, high: float, finest: float = 0) -> "Axis":
        rough = max((high - low) / 8, finest) or 1
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        return cls(title, [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)])

    @classmethod
    def logarithmic(cls, title: str, values: Sequence[float]) -> "Axis":
        first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        return cls(title, [10.0**power for power in range(first, last + 1)], math.log10)

    def share(self, value: float) -> float:
        low, high = self.warp(self.ticks[0]), self.warp(self.ticks[-1])
        return (self.warp(value) - low) / (high - low)


@dataclass(frozen=True)
class Plot:
    across: Axis
    up: Axis

    def x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * self.across.share(value)

    def y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * self.up.share(value)

    def line(self, points: Sequence[tuple[float, float]], style: str) -> Element:
        return tag("polyline", points=" ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points), class_=style)

    def box(self, xs: tuple[float, float], ys: tuple[float, float], style: str, hint: str) -> Element:
        (left, right), (bottom, top) = map(self.x, xs), map(self.y, ys)
        size = {"width": max(right - left, 0.5), "height": max(bottom - top, 0.5)}
        return tag("rect", tag("title", hint), x=left, y=top, class_=style, **size)

    def label(self, text: str, x: float, y: float, anchor: str, under: bool = False) -> Element:
        """Just above the point, or under it."""
        inward = -4 if anchor == "end" else 4
        return tag("text", text, x=self.x(x) + inward, y=self.y(y) + (14 if under else -5), text_anchor=anchor)

    def svg(self, description: str, marks: Sequence[Element]) -> Element:
        xs, ys = self.across.ticks, self.up.ticks
        frame = [
            *(self.line([(x, ys[0]), (x, ys[-1])], "grid") for x in xs),
            *(self.line([(xs[0], y), (xs[-1], y)], "grid") for y in ys),
            *(tag("text", f"{x:,g}", x=self.x(x), y=_BOTTOM + 17, text_anchor="middle") for x in xs),
            *(tag("text", f"{y:,g}", x=_LEFT - 7, y=self.y(y) + 4, text_anchor="end") for y in ys),
            tag("text", self.across.title, x=(_LEFT + _RIGHT) / 2, y=HEIGHT - 6, text_anchor="middle"),
            tag("text", self.up.title, transform=f"translate(14 {_BOTTOM / 2}) rotate(-90)", text_anchor="middle"),
        ]
        return tag("svg", *frame, *marks, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=description)
