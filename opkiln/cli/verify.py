"""Build a source and check its results. The exit status is 0 if they are right, and 1 if they are wrong or unproven.

A model is checked kernel by kernel, then whole against the numpy reference, then against LiteRT or ONNX Runtime. An
operator list is checked against numpy, each operator's ONNX graph, and LiteRT.
"""

import argparse
import math

from opkiln.cli.options import add_tensor_files, tuning_of
from opkiln.cli.trials import add_trial, open_rig, read_trial_source, repeat_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial(parser, "run this many times, and judge the last")
    add_tensor_files(parser, "--expected", "outputs to compare with as well")
    whose = "against peers and --expected, in place of the measured allowance"
    parser.add_argument("--atol", type=_tolerance, metavar="A", help=f"how far an output value may be off {whose}")
    parser.add_argument("--rtol", type=_tolerance, metavar="R", help="the same as a share of the value; the two add up")


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more, such as 1e-4")
    return value


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.models import verify_model
    from opkiln.checking.operators import verify_operators
    from opkiln.checking.tolerances import Given
    from opkiln.codegen.graph import Graph
    from opkiln.errors import InvalidArgument

    if options.expected and not options.inputs:
        raise InvalidArgument("--expected needs the --inputs that give those outputs")
    given = None if options.atol is options.rtol is None else Given(options.atol or 0, options.rtol or 0)
    trial, verdicts = (options.inputs, options.expected, options.seed, repeat_of(options) or 1, given), set()
    with open_rig(options, tuning := tuning_of(options)) as rig:
        source = read_trial_source(options)
        if isinstance(source, Graph):
            findings = verify_model(options.source, source, rig, *trial)
        else:
            findings = verify_operators(source, rig, *trial)
        for finding in findings:
            print(finding, flush=True)
            verdicts.add(finding.verdict)
    if tuning:
        print(f"{len(tuning.tuned)} tuned kernels from {tuning.path} took part")
    inputs = "the given inputs" if options.inputs else f"random inputs (--seed {options.seed})"
    result = "WRONG" if "FAIL" in verdicts else "UNPROVEN" if "WEAK" in verdicts else "right"
    print(f"{options.source.name} is {result} for {rig.place}, on {inputs}")
    return 0 if result == "right" else 1
