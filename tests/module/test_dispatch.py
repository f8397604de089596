"""Choosing a variant, on QEMU's models of older and newer processors."""

import ctypes

import numpy as np
import pytest
from support.compiled import run_fenced
from support.functions import add_ramp_twice, build_functions, ramp

import opkiln
from opkiln.arguments import aligned_bytes
from opkiln.codegen.emit.status import Status
from opkiln.targets.host import host_processor
from opkiln.targets.machines import CPUS
from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import resolve_target

NAMES = [cpu.name for cpu in CPUS]
ZEROS = {"x": np.zeros(64, np.float32)}


def telltale(machine):
    """A function whose answer names the variant that computed it."""
    return [add_ramp_twice(machine, ramp_scale=NAMES.index(machine.name))]


def variant_of(outputs):
    index = int(outputs["y"][1] / 2)
    np.testing.assert_array_equal(outputs["y"], 2 * index * ramp(64))
    return NAMES[index]


@pytest.mark.parametrize(
    ("target", "choices"),
    [
        (
            "x86-64",
            {
                "qemu64": "x86-sse2",
                "Nehalem": "x86-sse2",
                "IvyBridge": "x86-sse2",  # AVX, but no AVX2
                "Haswell": "x86-avx2",
                "Haswell,-fma": "x86-sse2",
                "Haswell,-xsave": "x86-sse2",  # the system does not save the wide registers
            },
        ),
        ("arm64", {"cortex-a53": "arm64-neon", "cortex-a76": "arm64-dotprod", "max": "arm64-i8mm"}),
    ],
)
def test_the_best_variant_that_the_processor_runs_is_chosen(target, choices):
    module = build_functions(telltale, target)
    assert {model: variant_of(run_fenced(module, ZEROS, runner=QemuRunner(model))) for model in choices} == choices


def test_this_processor_gets_the_variant_that_host_names():
    target = "x86-64" if host_processor().architecture == "x86_64" else "arm64"
    assert variant_of(build_functions(telltale, target).run(ZEROS)) == resolve_target("host").name


@pytest.mark.parametrize(
    ("target", "model"), [("x86-avx2", "Nehalem"), ("arm64-i8mm", "cortex-a76"), ("armv7-neon", "cortex-r5f")]
)
def test_a_single_variant_knows_that_an_older_processor_cannot_run_it(target, model):
    module, runner = build_functions(telltale, target), QemuRunner(model)
    with pytest.raises(opkiln.Error, match="lacks instructions"):
        run_fenced(module, ZEROS, runner=runner)


def test_nobody_meets_an_illegal_instruction(tmp_path):
    """The richest x86 target either runs here, or is refused from both Python and C."""
    module = build_functions(telltale, "x86-avx512-vnni")
    if resolve_target("host").name == module.target:
        assert variant_of(module.run(ZEROS)) == module.target
        return
    with pytest.raises(opkiln.Error, match="lacks instructions of the target x86-avx512-vnni"):
        module.run(ZEROS)
    if host_processor().architecture == "x86_64":
        module.save(tmp_path)
        library, buffers = ctypes.CDLL(str(tmp_path / "libnet.so")), [aligned_bytes(256) for _ in range(3)]
        assert library.net_supported() == 0
        assert library.net_run(*(ctypes.c_void_p(b.ctypes.data) for b in buffers), None) == Status.UNSUPPORTED_MACHINE
