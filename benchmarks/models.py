"""Races models against the installed engines on one thread, and writes a Markdown table and an SVG bar chart.

A source is a model file, a case folder, or a folder of case folders. A case folder holds model.onnx or model.tflite,
inputs.npz, expected.npz, and case.json. That has `atol` and `rtol`, or the `error` allowed as a share of the norm, and
perhaps `shapes`, the bounds of `dims`, and `flags` with a --data-limit. With `dims`, one module is also raced on
inputs_2.npz and so on.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from opkiln import Error
from opkiln.checking.functions import ModelFunction
from opkiln.checking.racing import OURS, race
from opkiln.checking.samples import case_shapes
from opkiln.checking.testbed import Testbed
from opkiln.checking.timing import ROUND_SECONDS, ROUNDS
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.settings import Settings, ignore
from opkiln.targets.host import host_processor
from opkiln.targets.table import resolve_target

PACKAGES = ("opkiln", "ai-edge-litert", "onnxruntime", "openvino")
LABELS, PLOT, NOTES, ROW = 220, 380, 260, 22  # the chart's columns and its row height, in pixels


@dataclass(frozen=True)
class Result:
    name: str
    medians: dict[str, float]  # seconds, by engine
    inexact: set[str]  # the engines outside the case's tolerance
    build_seconds: float

    @property
    def rival(self) -> str | None:
        return min((engine for engine in self.medians if engine != OURS), key=self.medians.__getitem__, default=None)

    @property
    def speed(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.medians[self.rival] / self.medians[OURS] if self.rival else None


def find_sources(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        cases = [*path.glob("case.json"), *sorted(path.glob("*/case.json"))]
        if path.is_dir() and not cases:
            raise Error(f"there is no case.json in {path} or its folders")
        yield from [case.parent for case in cases] or [path]


def is_close(found: np.ndarray, wanted: np.ndarray, facts: Mapping[str, Any]) -> bool:
    found, wanted = (array.ravel().astype(np.float64) for array in (found, wanted))
    if found.size != wanted.size:
        return False
    if "error" in facts:
        return bool(np.linalg.norm(found - wanted) <= facts["error"] * np.linalg.norm(wanted))
    return np.allclose(found, wanted, facts["rtol"], facts["atol"], equal_nan=True)


def request_of(model: Path, facts: Mapping[str, Any]) -> SizeRequest:
    flags = argparse.ArgumentParser(prog=f"the flags of {model.parent}")
    flags.add_argument("--data-limit", type=int)
    dims = {name: (least, most) for name, (least, most) in facts.get("dims", {}).items()}
    return SizeRequest(case_shapes(model), dims, flags.parse_args(facts.get("flags", [])).data_limit)


def measure(source: Path, testbed: Testbed) -> Iterator[Result]:
    model, facts, runs = source, {}, [None]
    if source.is_dir():
        model = source / ("model.onnx" if (source / "model.onnx").exists() else "model.tflite")
        facts = json.loads((source / "case.json").read_text(encoding="utf-8-sig"))
        runs = sorted(source.glob("inputs*.npz" if "dims" in facts else "inputs.npz"))
    start = time.perf_counter()
    graph = read_model(model, request_of(model, facts), ignore).functions[0]
    module = testbed.build_graphs([graph])
    build_seconds = time.perf_counter() - start
    for file in runs:
        sample = ModelFunction(model, graph).sample([str(file)] if file else [])
        expected = dict(np.load(file.with_name(file.name.replace("inputs", "expected")))) if file else {}
        raced = race(sample, module, testbed)
        inexact = {
            engine
            for engine, outputs in raced.outputs.items()
            if not all(is_close(outputs[name], wanted, facts) for name, wanted in expected.items())
        }
        if OURS in inexact:
            raise Error(f"the outputs of {source} are outside its tolerance")
        name = source.name if source.is_dir() else source.stem
        if "dims" in facts:
            name += f", {'x'.join(map(str, next(iter(sample.feeds.values())).shape))}"
        yield Result(name, {engine: times.median for engine, times in raced.times.items()}, inexact, build_seconds)


def method(target: str) -> list[str]:
    def installed() -> Iterator[str]:
        for package in PACKAGES:
            try:
                yield f"{package} {version(package)}"
            except PackageNotFoundError:
                continue

    return [
        f"One thread of {host_processor().name}, target {target}.",
        f"Median of all runs in {ROUNDS} interleaved rounds of {ROUND_SECONDS * 1e3:.0f} ms, each called from Python.",
        f"{', '.join(installed())}.",
    ]


def markdown(results: Sequence[Result], notes: Sequence[str]) -> str:
    engines = list(dict.fromkeys(engine for result in results for engine in result.medians))

    def row(result: Result) -> list[str]:
        times = [
            f"{result.medians[e] * 1e6:,.1f}{' †' * (e in result.inexact)}" if e in result.medians else ""
            for e in engines
        ]
        speed = f"{result.speed:.2f}" if result.speed else ""
        return [result.name.replace("|", r"\|"), *times, speed, f"{result.build_seconds:.1f}"]

    heading = ["Model", *(f"{engine}, µs" for engine in engines), "Fastest peer / opkiln", "Build, s"]
    rows = [heading, ["---", *["---:"] * (len(heading) - 1)], *map(row, results)]
    if speeds := [result.speed for result in results if result.speed]:
        notes = [f"Geometric mean {statistics.geometric_mean(speeds):.2f}, least {min(speeds):.2f}.", *notes]
    if any(result.inexact for result in results):
        notes = [*notes, "† Outside the case's tolerance, and counted all the same."]
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in rows), "", *notes, ""])


def chart(results: Sequence[Result], notes: Sequence[str]) -> str:
    bars = sorted(((result.speed, result) for result in results if result.speed), key=lambda bar: -bar[0])
    unit = PLOT / max([1.0, *(speed for speed, _ in bars)])
    top, bottom = 2.5 * ROW, (2.5 + len(bars)) * ROW

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    parts = [text(10, ROW, "Speed of opkiln relative to the fastest peer (longer is faster)", 'font-weight="bold"')]
    for index, (speed, result) in enumerate(bars):
        y, colour = top + index * ROW, "#2b7bba" if speed >= 1 else "#d9822b"
        parts += [
            text(LABELS - 8, y + 15, result.name, 'text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y + 3:.0f}" width="{speed * unit:.1f}" height="{ROW - 6}" fill="{colour}"/>',
            text(LABELS + max(speed, 1) * unit + 6, y + 15, f"{speed:.2f} x {result.rival}"),
        ]
    parts += [
        f'<path d="M{LABELS + unit:.1f} {top:.0f}V{bottom:.0f}" stroke="#222" stroke-dasharray="4 3"/>',
        text(LABELS + unit, top - 5, "fastest peer", 'text-anchor="middle"'),
        *(text(10, bottom + ROW * (1 + 0.75 * i), note, 'font-size="11" fill="#555"') for i, note in enumerate(notes)),
    ]
    size = f'width="{LABELS + PLOT + NOTES}" height="{bottom + ROW * (1 + 0.75 * len(notes)):.0f}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>", ""])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument("--target", default="host", help="one that this machine runs natively")
    parser.add_argument("--table", type=Path, metavar="FILE.md", help="write the table here as well")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args(arguments)
    results = []
    with Testbed(Settings("model", resolve_target(options.target))) as testbed:
        testbed.require_timing()
        for source in list(find_sources(options.sources)):
            print(f"timing {source}", file=sys.stderr)
            results += measure(source, testbed)
    notes = method(testbed.settings.target.name)
    print(markdown(results, notes), end="")
    for path, render in ((options.table, markdown), (options.chart, chart)):
        if path:
            path.write_text(render(results, notes), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError) as error:
        sys.exit(str(error))
