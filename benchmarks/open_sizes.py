"""Times one module with open dimensions against a module that is built for each size, and writes a Markdown table.

    open_sizes.py CASE --at batch_size=1,sequence_length=12 --at batch_size=8,sequence_length=32
    open_sizes.py model.onnx --shape input=1,3,h,w --dim h=32..512 --dim w=32..512 --at h=224,w=224

A case is a folder with model.onnx or model.tflite, and a case.json whose `dims` has the bounds that no --dim gives.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from opkiln import Error
from opkiln.building import build_source
from opkiln.checking.samples import model_inputs
from opkiln.checking.timing import take_turns
from opkiln.cli.options import add_source, add_threads, request_of
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.settings import Settings
from opkiln.runtime.module import Module
from opkiln.targets.table import resolve_target

_NOTICE = partial(print, file=sys.stderr)


def sizes(text: str) -> dict[str, int]:
    return {name: int(size) for name, size in (pair.split("=") for pair in text.split(","))}


def model_and_request(options: argparse.Namespace) -> tuple[Path, SizeRequest]:
    source, request = Path(options.source), request_of(options)
    if not source.is_dir():
        return source, request
    models = [path for path in (source / "model.onnx", source / "model.tflite") if path.exists()]
    if not (models and (source / "case.json").exists()):
        raise Error(f"{source} needs a case.json, and a model.onnx or a model.tflite")
    dims = json.loads((source / "case.json").read_text(encoding="utf-8")).get("dims", {})
    return models[0], replace(request, dims={**dims, **request.dims})


def compare(options: argparse.Namespace) -> None:
    (model, request), settings = model_and_request(options), Settings("net", resolve_target(options.target))

    def built(request: SizeRequest) -> tuple[Module, float]:
        started = time.perf_counter()
        return build_source(model, request, settings, _NOTICE), time.perf_counter() - started

    general, seconds = built(request)
    print(f"The open module took {seconds:.0f} s to build. Times are the least of many runs that take turns.\n")
    print("| Size | Open (ms) | Pinned (ms) | Ratio | Pinned build (s) |\n| --- | ---: | ---: | ---: | ---: |")
    for values in options.at:
        fixed = replace(request, dims={**request.dims, **{name: (size, size) for name, size in values.items()}})
        (special, seconds), graph = built(fixed), read_model(model, fixed, _NOTICE)
        if graph.calling.dims:
            raise Error(f"--at needs a size for {' and '.join(graph.calling.dims)} too")
        feeds, modules = model_inputs(graph, []), {"open": general, "pinned": special}
        calls = {name: partial(module.run, feeds, threads=options.threads) for name, module in modules.items()}
        ours, theirs = (times.minimum * 1000 for times in take_turns(calls, options.repeat).values())
        size = ", ".join(f"{name} {size}" for name, size in values.items())
        print(f"| {size} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} | {seconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_source(parser)
    add_threads(parser)
    parser.add_argument("--target", default="host", help="one that this machine runs")
    parser.add_argument("--at", type=sizes, action="append", required=True, metavar="NAME=N,...", help="a size to time")
    parser.add_argument("--repeat", type=int, metavar="N", help="runs of each module at each size")
    try:
        compare(parser.parse_args())
    except Error as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
