"""Build a source and check its results. The exit status is 0 if they are right, and 1 if not.

A model is checked kernel by kernel, then whole against the numpy reference, then against LiteRT or ONNX Runtime. An
operator list is checked against numpy, each operator's ONNX graph, and LiteRT.
"""

import argparse

from opkiln.commands.options import add_tensor_files, tuning_of
from opkiln.commands.trials import add_trial, open_rig, read_trial_source, repeat_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial(parser, "run this many times, and judge the last")
    add_tensor_files(parser, "--expected", "outputs to compare with as well")


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.models import verify_model
    from opkiln.checking.operators import verify_operators
    from opkiln.codegen.graph import Graph
    from opkiln.errors import InvalidArgument

    if options.expected and not options.inputs:
        raise InvalidArgument("--expected needs the --inputs that give those outputs")
    trial, failures = (options.inputs, options.expected, options.seed, repeat_of(options) or 1), 0
    with open_rig(options, tuning := tuning_of(options)) as rig:
        source = read_trial_source(options)
        if isinstance(source, Graph):
            findings = verify_model(options.source, source, rig, *trial)
        else:
            findings = verify_operators(source, rig, *trial)
        for finding in findings:
            print(finding, flush=True)
            failures += finding.verdict == "FAIL"
    if tuning:
        print(f"{len(tuning.tuned)} tuned kernels from {tuning.path} took part")
    inputs = "the given inputs" if options.inputs else f"random inputs (--seed {options.seed})"
    print(f"{options.source.name} is {'WRONG' if failures else 'right'} for {rig.place}, on {inputs}")
    return 1 if failures else 0
