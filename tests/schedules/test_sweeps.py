"""Every family on every machine, against numpy: between guard pages, and with its tasks split among threads."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.avx512 import described_call, on_avx2
from support.compiled import run_all_fenced, settings_for
from support.functions import MUCH_WORK
from support.layers import layer
from support.microcontrollers import microcontroller_sweeps
from support.sweeps import SWEEPS, feeds_for, knobs_of, seeded
from support.tuning import CPU_FAMILIES
from tvm import tirx

from opkiln.building import build_program
from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.program import Call, Function
from opkiln.targets.host import host_processor
from opkiln.targets.machines import AARCH64, CPUS, X86_AMX, X86_AVX2, X86_AVX512, X86_AVX512_VNNI, Architecture, Cpu
from opkiln.targets.runners import QemuRunner
from opkiln.targets.table import Target

HOST = host_processor()
# Rows with narrow floats add only products, which test_further_instructions.py sweeps.
_ROWS = [cpu for cpu in CPUS if not cpu.narrow_floats]
MACHINES = {
    cpu.name: cpu for cpu in _ROWS if HOST.runs(cpu) or cpu.architecture.emulator_lacks.isdisjoint(cpu.features)
}
MACHINES |= {f"described-{cpu.name}": on_avx2(cpu) for cpu in (X86_AVX512, X86_AVX512_VNNI)}
# A new row and nothing else: it has no instructions of its own, and no feature check.
_BARE = Architecture(
    "bare",
    AARCH64.macros,
    AARCH64.cross_compiler,
    AARCH64.packages,
    AARCH64.emulator,
    AARCH64.stack_reservations,
    AARCH64.core_feature,
)
MACHINES["bare"] = Cpu("bare", _BARE, "aarch64-linux-gnu", ("neon",), vector_bytes=16, vector_registers=32)
THREADS = (1, 3)


@dataclass
class Trial:
    topic: str
    graph: Graph
    feeds: dict
    function: Function
    kernels: list  # of the family that is swept
    tolerance: float = 0
    outputs: dict = None  # by the number of threads

    def faults(self):
        expected = self.graph.evaluate(self.feeds)[self.graph.outputs["y"]]
        shapes = ", ".join(str(tensor) for tensor in self.graph.nodes[-1].inputs)
        for threads, outputs in self.outputs.items():
            is_right = (
                np.isclose(outputs["y"], expected, 0, self.tolerance) if self.tolerance else outputs["y"] == expected
            )
            if len(wrong := np.argwhere(~is_right)):
                at = tuple(wrong[0].tolist())
                yield (
                    f"{self.function.name} of {shapes}, with {[kernel.knobs for kernel in self.kernels]} on {threads} "
                    f"threads: {len(wrong)} wrong, first {outputs['y'][at]} for {expected[at]} at {at}"
                )


def extremes():
    """The same on every machine: the largest products of either sign, which a sum in 16 bits would not hold."""
    x = np.array([[255] * 50, [0] * 50, [255, 0] * 25], np.uint8)
    weights = np.array([[-128, 127, -128, 127, 0], [-128, 127, 127, -128, -1]] * 25, np.int8)
    sums = Tensor("y", (), "int32")
    for x_zero, w_zero in ((0, 0), (255, 0), (0, 127), (255, -128)):
        q, quant = Tensor("x", x.shape, "uint8", Quant.of(1, x_zero)), Quant.of(1, w_zero)
        yield layer(MatMul(), q, constant(weights, quant=quant), like=sums), {"x": x}
    image = np.tile(x[:, :3], (6, 1)).T.reshape(1, 3, 3, 6).repeat(3, 3)
    taps = constant(np.resize(np.int8([-128, 127]), (9, 18)).T.reshape(18, 3, 3, 1), quant=Quant.of(1, 127))
    yield layer(Conv(groups=18), Tensor("x", image.shape, "uint8", Quant.of(1, 0)), taps, like=sums), {"x": image}
    logits = np.int8([[127] * 12, [-128] * 11 + [127], range(0, 120, 10)])  # their sums need 64 bits
    yield layer(Softmax(1), Tensor("x", logits.shape, "int8", Quant.of(0.05, 0))), {"x": logits}


def trials_for(name, machine):
    for family, sweep in (microcontroller_sweeps(machine) if machine.board else SWEEPS).items():
        rng = seeded(name, family.name)
        for case in sweep(rng, machine):
            kernels = []

            def choose(kernel, family=family, case=case, rng=rng, kernels=kernels):
                if kernel.family is not family:
                    return None
                kernels.append(replace(kernel, knobs=knobs_of(case, kernel, rng)))
                return kernels[-1].knobs

            function = lower(case.graph, replace(machine, **case.facts), choose)
            yield Trial(family.name, case.graph, feeds_for(rng, case.graph), function, kernels, case.tolerance)
    for graph, feeds in extremes():
        yield Trial("extremes", graph, feeds, lower(graph, machine), [])


@pytest.fixture(scope="module", params=MACHINES)
def trials(request):
    """One library and one process for each machine."""
    machine = MACHINES[request.param]
    trials, target = list(trials_for(request.param, machine)), Target(machine.name, (machine,))
    for number, trial in enumerate(trials):
        trial.function.name = f"{trial.topic}{number}"
        trial.function.steps = [replace(s, steps=MUCH_WORK) if isinstance(s, Call) else s for s in trial.function.steps]
    with pytest.MonkeyPatch.context() as patch:
        if request.param.startswith("described"):
            patch.setattr(tirx, "call_llvm_pure_intrin", described_call)
        module = build_program(lambda _: [trial.function for trial in trials], settings_for(target))
    calls = [(trial.function.name, trial.feeds) for trial in trials]
    has_own_runner = machine.architecture.runs_in_javascript or machine.board
    runner, counts = (None, [1]) if has_own_runner else (None if HOST.runs(machine) else QemuRunner(), THREADS)
    runs = [run_all_fenced(module, calls, threads, runner, target) for threads in counts]
    for trial, *outputs in zip(trials, *runs, strict=True):
        trial.outputs = dict(zip(counts, outputs, strict=True))
    return trials


def test_every_family_has_a_sweep():
    assert {*SWEEPS, *(family for cpu in CPUS if cpu.board for family in microcontroller_sweeps(cpu))} == CPU_FAMILIES
    for family, sweep in SWEEPS.items():
        assert any(list(sweep(seeded(), machine)) for machine in (X86_AVX2, X86_AMX)), family.name


def test_each_case_reaches_its_family(trials):
    assert [trial.function.name for trial in trials if trial.topic != "extremes" and not trial.kernels] == []


def test_tasks_are_really_split(trials):
    swept = {trial.topic for trial in trials if trial.kernels}
    assert swept == {t.topic for t in trials if any(k.tasks.count >= 2 * k.tasks.grain for k in t.kernels)}


def test_kernels_equal_numpy(trials):
    faults = [fault for trial in trials for fault in trial.faults()]
    assert not faults, "\n".join(faults)
