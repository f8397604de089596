"""Build a source and check its results. The exit status is 0 if they are right, and 1 if they are wrong or unproven.

It is checked kernel by kernel, then whole against the numpy reference, then against LiteRT or ONNX Runtime.
"""

import argparse
import math

from opkiln.cli.options import add_tensor_files, number, print_json, tuning_of
from opkiln.cli.testbed_options import add_testbed, chosen_functions, open_testbed, repeat_of
from opkiln.errors import InvalidArgument

_tolerance = number(float, lambda value: 0 <= value < math.inf, "a finite number of 0 or more, such as 1e-4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_testbed(parser, "run this many times, and judge the last")
    add_tensor_files(parser, "--expected", "outputs to compare with as well")
    whose = "against peers and --expected, in place of the measured allowance"
    parser.add_argument("--atol", type=_tolerance, metavar="A", help=f"how far an output value may be off {whose}")
    parser.add_argument("--rtol", type=_tolerance, metavar="R", help="the same as a share of the value; the two add up")


def run(options: argparse.Namespace) -> int:
    from opkiln.checking.tolerances import UserTolerance
    from opkiln.checking.verifying import Verification

    if options.expected and not options.inputs:
        raise InvalidArgument("--expected needs the --inputs that give those outputs")
    given = None if options.atol is options.rtol is None else UserTolerance(options.atol or 0, options.rtol or 0)
    repeat, findings = repeat_of(options) or 1, []
    with open_testbed(options, tuning := tuning_of(options)) as testbed:
        verification = Verification(testbed, options.inputs, options.expected, options.seed, repeat, given)
        for finding in verification.findings(chosen_functions(options)):
            findings.append(finding)
            if not options.json:
                print(finding, flush=True)
    verdicts = {finding.verdict for finding in findings}
    result = "WRONG" if "FAIL" in verdicts else "UNPROVEN" if "WEAK" in verdicts else "right"
    if options.json:
        about = {
            "source": str(options.source),
            "place": testbed.place,
            "seed": None if options.inputs else options.seed,
        }
        print_json({**about, "result": result, "findings": findings})
    else:
        if tuning:
            print(f"{len(tuning.tuned)} tuned kernels from {tuning.path} took part")
        inputs = "the given inputs" if options.inputs else f"random inputs (--seed {options.seed})"
        print(f"{options.source.name} is {result} for {testbed.place}, on {inputs}")
    return 0 if result == "right" else 1
