"""Run a built module on tensors in files: natively, under QEMU, or on a device."""

import argparse
from pathlib import Path

from opkiln.cli.options import add_compiler, add_device, add_tensor_files, add_threads, check_writable, device_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a module's folder, or its manifest")
    parser.add_argument("--function", metavar="F", help="which table of an operator list, or signature of a model")
    add_tensor_files(parser, "--inputs", "what to run on")
    add_tensor_files(parser, "--outputs", "where the results go", required=True)
    add_threads(parser)
    add_device(parser)
    add_compiler(parser)


def run(options: argparse.Namespace) -> int:
    from opkiln.runtime.module import load, manifest_of
    from opkiln.runtime.tensor_files import place_files, place_outputs, read_tensors, write_tensors

    module = load(options.folder, cc=options.cc, **device_of(options))
    signature = manifest_of(module).function(options.function)
    destinations = place_outputs(options.outputs, signature.results)
    sources = place_files(options.inputs, signature.inputs, "input")
    check_writable([path for path, _ in sources], [path for path, _ in destinations])
    inputs = read_tensors(options.inputs, signature.inputs)
    write_tensors(destinations, module.run(inputs, threads=options.threads, function=options.function))
    return 0
