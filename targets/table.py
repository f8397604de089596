"""The names that `--target` takes, and the machines that each stands for."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.errors import Error, InvalidArgument
from opkiln.targets import host, llvm, machines
from opkiln.targets.cuda import parse_architectures
from opkiln.targets.machines import Architecture, Cpu, Gpu, Machine
from opkiln.targets.systems import System


@dataclass(frozen=True)
class Target:
    """What one library is built for. With several variants, best first, the library chooses at run time."""

    name: str
    variants: tuple[Machine, ...]
    precision: str = "f32"  # what was allowed; each variant has what it can make of that
    system: System | None = None  # with none, the C compiler decides

    @property
    def cpus(self) -> tuple[Cpu, ...]:
        """The variants of a CPU target; none for a GPU."""
        return tuple(variant for variant in self.variants if isinstance(variant, Cpu))

    @property
    def architecture(self) -> Architecture:
        """The processor that calls the library. A GPU is driven by this machine's."""
        return self.cpus[0].architecture if self.cpus else host.host_processor().architecture

    @property
    def narrowest(self) -> str:
        """The coarsest precision that any variant computes in."""
        used = {machine.precision for machine in self.variants}
        return next((each for each in machines.PRECISIONS[self.precision] if each in used), "f32")

    def narrowest_for(self, own: str) -> str:
        """The same for a model that itself multiplies in that precision."""
        return gpu.for_model(own).precision if isinstance(gpu := self.variants[0], Gpu) else self.narrowest

    @property
    def precision_notice(self) -> str | None:
        """What to tell a user whose --precision changes nothing on some variants."""
        idle = [machine.name for machine in self.variants if machine.precision == "f32"]
        if self.precision == "f32" or not idle:
            return None
        return f"--precision {self.precision} has no instructions on {', '.join(idle)}, where products stay float32"

    @property
    def usual_system(self) -> System:
        """If neither --system nor a compiler is named: this machine's, where the architecture has it."""
        systems = self.architecture.systems
        return host.host_system() if host.host_system() in systems else systems[0]

    @property
    def is_emulated(self) -> bool:
        """On this machine. An emulator that has every extension also stands in for an older processor."""
        processor = host.host_processor()
        if processor.architecture != self.architecture:
            return True
        return not (processor.runs(self.cpus[-1]) or self.architecture.emulator_lacks)


TARGETS = {
    target.name: target
    for target in (
        *(Target(cpu.name, (cpu,)) for cpu in machines.CPUS),
        *(
            Target(name, tuple(cpu for cpu in reversed(machines.CPUS) if cpu.architecture == architecture))
            for name, architecture in machines.CHOSEN_AT_RUN_TIME.items()
        ),
        Target("cuda", (Gpu(),)),
    )
}
TARGET_NAMES = ("host", *TARGETS)
# What uname, Docker, Android and compilers call them.
_OTHER_NAMES = {
    "arm64": ("aarch64", "arm64-v8a", "armv8"),
    "armv7-neon": ("armeabi-v7a", "armhf", "armv7", "armv7l"),
    "host": ("native",),
    "wasm32": ("wasm", "webassembly"),
    "x86-64": ("amd64", "x64"),
}


def target_name(spelling: str) -> str:
    """The table's name for a common spelling, such as aarch64-dotprod or X86_64. Any other stays as it is."""
    name = str(spelling).lower().replace("_", "-")
    name = next((own for own, others in _OTHER_NAMES.items() if name in others), name.replace("aarch64-", "arm64-"))
    return name if name in TARGET_NAMES else spelling


def _in_place_of(name: str) -> str:
    """The way forward from a name that is no target. Systems and cores are often taken for one."""
    for target, architecture in machines.CHOSEN_AT_RUN_TIME.items():
        if name in map(str, architecture.systems):
            return f"that is a system, so pass --system {name} with a target such as {target}"
    for cpu in machines.CPUS:
        if name in cpu.architecture.boards:
            return f"that is a core, so pass --target {cpu.name} --cpu {name}"
    return f"choose one of {', '.join(TARGET_NAMES)}"


def resolve_target(
    name: str,
    cpu: str | None = None,
    arch: str | Sequence[str] | None = None,
    precision: str = "f32",
    system: str | None = None,
) -> Target:
    """The target of that name, for the core `cpu` or the GPUs `arch`. `host` is this processor's best named target."""
    if (name := target_name(name)) not in TARGET_NAMES:
        raise InvalidArgument(f"unknown target {name!r}; {_in_place_of(str(name).lower())}")
    if not isinstance(precision, str) or precision not in machines.PRECISIONS:
        raise InvalidArgument(f"--precision is {precision!r}; choose one of {', '.join(machines.PRECISIONS)}")
    target = best_target(host.host_processor(), precision) if name == "host" else TARGETS[name]
    if name in machines.CHOSEN_AT_RUN_TIME:
        target = replace(target, variants=tuple(cpu for cpu in target.cpus if is_of_use(cpu, precision)))
    if arch is not None:
        if target.cpus:
            raise InvalidArgument(f"--arch names GPU architectures, and the target {name} has none; add --target cuda")
        target = replace(target, variants=(Gpu(architectures=parse_architectures(arch)),))
    target = target if system is None else on_system(target, system)
    return _with_precision(target if cpu is None else _scheduled_for(target, cpu), precision)


def on_system(target: Target, name: str) -> Target:
    systems = {each.name: each for each in (target.architecture.systems if target.cpus else [host.host_system()])}
    if (system := systems.get(str(name).lower())) is None:
        others = f", or choose one of {', '.join(systems)}" if len(systems) > 1 else ""
        raise InvalidArgument(f"the target {target.name} has no system {name!r}; leave --system out{others}")
    return replace(target, system=system)


def is_of_use(cpu: Cpu, precision: str = "f32") -> bool:
    """A row that adds only narrow floats to another is of none, unless they are allowed."""
    is_allowed = not set(cpu.narrow_floats).isdisjoint(machines.PRECISIONS[precision])
    return is_allowed or all(row.byte_dot != cpu.byte_dot for row in poorer_rows(cpu))


def poorer_rows(cpu: Cpu) -> list[Cpu]:
    """Those to which its own row adds only instructions for products, the best first."""
    own = [row for row in machines.CPUS if row.name == cpu.name]
    return [row for row in reversed(machines.CPUS) if own and row != own[0] and own[0].extends(row)]


def _with_precision(target: Target, precision: str) -> Target:
    def narrowed(machine: Machine) -> Machine:
        usable = (each for each in machines.PRECISIONS[precision] if each in machine.narrow_floats)
        return replace(machine, precision=next(usable, "f32"))

    return replace(target, variants=tuple(map(narrowed, target.variants)), precision=precision)


def best_target(processor: host.Processor, precision: str = "f32") -> Target:
    """The richest single instruction set that the processor runs."""
    runnable = [cpu for cpu in machines.CPUS if processor.runs(cpu) and is_of_use(cpu, precision)]
    if not runnable:
        raise Error(f"no target runs on this processor ({processor.name}); name one to cross-compile with --target")
    best = runnable[-1]
    return Target(best.name, (replace(best, one_integer_multiplier=processor.one_integer_multiplier),))


def _scheduled_for(target: Target, core: str) -> Target:
    if not (target.cpus and target.architecture.core_feature):
        raise InvalidArgument(f"--cpu names a processor core, and the target {target.name} has none; leave it out")
    known = llvm.core_names(target.cpus[0])
    if core not in known:
        close = difflib.get_close_matches(core.lower(), known, n=5)
        raise InvalidArgument(
            f"--cpu {core!r} is no {target.architecture} core that LLVM knows; "
            + (f"the nearest names are {', '.join(close)}" if close else f"choose one of {', '.join(known)}")
        )
    slow = core in machines.CORES_WITH_ONE_INTEGER_MULTIPLIER
    return replace(target, variants=tuple(replace(cpu, core=core, one_integer_multiplier=slow) for cpu in target.cpus))
