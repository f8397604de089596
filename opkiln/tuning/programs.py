"""Programs that hold many versions of a function. Each kernel is compiled once, however many programs have it."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from opkiln.checking.differences import Arrays
from opkiln.checking.testbed import Testbed
from opkiln.codegen.emit.manifest import Manifest
from opkiln.codegen.program import Function
from opkiln.codegen.settings import Settings
from opkiln.codegen.workers import compile_each
from opkiln.errors import Error
from opkiln.runtime.executors import link_functions
from opkiln.schedules.kernel import Kernel
from opkiln.targets import runners
from opkiln.targets.machines import Machine
from opkiln.targets.processes import usable_cores
from opkiln.targets.toolchain import Toolchain
from opkiln.tuning.backends import NAME, KernelObject, backend_of
from opkiln.tuning.experiments import Experiment, Linked, Use, timed_calls

COMPILE_SECONDS = 30.0  # a hundred times what a CPU's kernel usually takes


class Linker:
    """It keeps its objects in `folder`."""

    def __init__(self, machine: Machine, toolchain: Toolchain, settings: Settings, folder: Path) -> None:
        self.machine, self.toolchain, self.settings, self._folder = machine, toolchain, settings, folder
        self._backend = backend_of(machine, toolchain, settings)
        self._broken: dict[Kernel, str] = {}
        self._symbols: dict[Kernel, str] = {}
        self._objects: dict[Kernel, KernelObject] = {}

    def has(self, kernel: Kernel) -> bool:
        return all(part in self._objects for part in self._backend.parts(kernel))

    def why_broken(self, kernel: Kernel) -> str | None:
        """If it has turned out not to compile."""
        return next(filter(None, map(self._broken.get, self._backend.parts(kernel))), None)

    def compile(self, kernels: Iterable[Kernel], until: float = math.inf) -> None:
        """In order, on every core, for as long as the clock is short of `until`."""
        self._compile_parts((part for kernel in kernels for part in self._backend.parts(kernel)), until)

    def _compile_parts(self, parts: Iterable[Kernel], until: float) -> None:
        missing = {
            part: self._symbols.setdefault(part, f"kernel{len(self._symbols)}")
            for part in parts
            if part not in self._objects and part not in self._broken
        }
        jobs, patience = [*missing.items()], self._backend.slowness * COMPILE_SECONDS
        with closing(compile_each(self._backend.compile, jobs, usable_cores(), until, patience)) as results:
            for done, (job, result) in enumerate(results, 1):
                self.settings.progress("Compiling kernels", done, len(jobs))
                part, symbol = jobs[job]
                if isinstance(result, Exception):
                    text = str(result) if isinstance(result, Error) else f"{type(result).__name__}: {result}"
                    self._broken[part] = text.strip().splitlines()[-1][:200]
                else:
                    (path := self._folder / f"{symbol}.o").write_bytes(result[0])
                    self._objects[part] = KernelObject(symbol, path, result[1])

    def _object_of(self, part: Kernel) -> KernelObject:
        if part not in self._objects:
            self._compile_parts([part], math.inf)
        if part in self._broken:
            raise Error(f"a {part.family.name} kernel cannot be compiled: {self._broken[part]}")
        return self._objects[part]

    @contextmanager
    def linked(self, functions: Sequence[Function], profile: bool, threads: int = 1) -> Iterator[Linked]:
        """Equal constants are stored once."""
        named = [self._backend.fitted(replace(function, name=f"f{i}")) for i, function in enumerate(functions)]
        self.compile(call.kernel for function in named for call in function.calls_and_rivals)
        manifest = Manifest.of(
            NAME, self.machine.name, self.toolchain.triple, {self.machine: named}, self.toolchain.system.name
        )
        with tempfile.TemporaryDirectory(dir=self._folder) as work:
            code, timers = self._backend.code(manifest, named, self._object_of, profile, Path(work))
            harness = link_functions(manifest, code, Path(work), self.toolchain, timers, with_pool=threads > 1)
            yield Linked(manifest, harness, [len(timed_calls([function])) for function in named])


class ProgramBuilder(Linker):
    """Builds for the best variant that the testbed's device runs."""

    def __init__(self, testbed: Testbed, folder: Path) -> None:
        super().__init__(testbed.runnable_variants()[0], testbed.toolchain, testbed.settings, folder)
        self.testbed = testbed

    @cached_property
    def runner(self) -> runners.Runner:
        """Also this machine's GPU gets a process of its own, since a kernel that faults spoils its context."""
        return self.testbed.runner or runners.NativeRunner()

    @contextmanager
    def experiment(
        self, functions: Sequence[Function], feeds: Sequence[Arrays], profile: bool = False
    ) -> Iterator[Experiment]:
        """Each function with its own feeds."""
        with self.linked(functions, profile, self.testbed.threads) as program:
            yield program.experiment(self.runner, [Use(*each) for each in enumerate(feeds)], self.testbed.threads)


@contextmanager
def open_builder(testbed: Testbed) -> Iterator[ProgramBuilder]:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        yield ProgramBuilder(testbed, Path(folder))
