"""List the targets, and how each would run on this machine."""

import argparse

from opkiln.reports.columns import in_columns
from opkiln.targets.host import host_processor
from opkiln.targets.machines import Cpu
from opkiln.targets.table import TARGETS, Target, resolve_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    rows = [("TARGET", "RUNS HERE", "INSTRUCTIONS"), ("host", "natively", f"the same as {resolve_target('host').name}")]
    rows += [(target.name, _how_it_runs(target), _description(target)) for target in TARGETS.values()]
    print(*in_columns(rows), sep="\n")
    return 0


def _how_it_runs(target: Target) -> str:
    if not target.cpus:
        return "on a GPU"
    if target.architecture.runs_in_javascript:
        return "under Node"
    if host_processor().runs(target.cpus[-1]):
        return "natively"
    can_emulate = target.architecture.emulator_lacks.isdisjoint(target.cpus[-1].features)
    return "under QEMU" if target.is_emulated and can_emulate else "no"


def _description(target: Target) -> str:
    if len(target.variants) > 1:
        return f"chosen at run time from {', '.join(variant.name for variant in target.variants)}"
    (machine,) = target.variants
    if isinstance(machine, Cpu):
        return f"{machine.architecture} with {', '.join(machine.features)}"
    return f"NVIDIA GPUs; by default {', '.join(machine.architectures)}"
