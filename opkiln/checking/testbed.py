"""Building for a target, and running the result here, under QEMU or on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from opkiln.building import build_program
from opkiln.checking.differences import Arrays
from opkiln.checking.precision import allowing
from opkiln.codegen.compiler import Program, graph_program
from opkiln.codegen.graph import Graph
from opkiln.codegen.settings import Settings
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import bind, check_status
from opkiln.runtime.executors import MOST_THREADS, Device, harness_call, link_module
from opkiln.runtime.module import Module, executor_of, files_of, manifest_of
from opkiln.targets import runners
from opkiln.targets.cuda_driver import open_device
from opkiln.targets.host import host_processor
from opkiln.targets.machines import Machine
from opkiln.targets.runners.remote import RemoteRunner
from opkiln.targets.toolchain import Toolchain

_CALLS_AT_ONCE = 16  # all their buffers are in memory together, on what may be a small board


class Request(NamedTuple):
    """A function of a module and its inputs, both by name."""

    function: str | None
    inputs: Arrays
    dims: Mapping[str, int] | None = None  # needed only for those that no input shows


class Testbed:
    """A CPU module runs in a process of its own between guard pages, so that a crash is a result like any other."""

    def __init__(self, settings: Settings, device: Device | None = None, threads: int = 1) -> None:
        if threads > MOST_THREADS:
            raise InvalidArgument(f"--threads is {threads}; the most is {MOST_THREADS}")
        self.settings, self.threads = settings, threads
        self.toolchain = Toolchain.find(settings.target, settings.cc)
        self.runner = runners.open_runner(self.toolchain, **device or {}) if settings.target.cpus or device else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.runner:
            self.runner.close()

    @property
    def is_here(self) -> bool:
        """Whether code runs natively on this machine, where the peers are."""
        return self.runner is None or isinstance(self.runner, runners.NativeRunner)

    @property
    def place(self) -> str:
        return f"{self.settings.target.name} {self.runner.place if self.runner else 'on this machine'}"

    def require_timing(self) -> None:
        if self.runner:
            self.runner.require_timing()
        self.runnable_variants()

    def runnable_variants(self) -> list[Machine]:
        """Best first. A target of which none runs is refused before anything is built."""
        target = self.toolchain.target
        if self.runner is None:
            open_device()
        if not (self.runner and target.cpus) or isinstance(self.runner, runners.QemuRunner | runners.BoardRunner):
            return list(target.variants)
        processor = self.runner.processor if isinstance(self.runner, RemoteRunner) else host_processor()
        if processor.architecture != target.architecture:  # the runner knows which mixtures work, and explains the rest
            return list(target.variants)
        if variants := [cpu for cpu in target.cpus if processor.runs(cpu)]:
            return list(variants)
        raise InvalidArgument(
            f"the processor {self.runner.place} lacks instructions of the target {target.name}; "
            "name a device that has them with --ssh HOST, or choose another target"
        )

    def build(self, program: Program, variant: Machine | None = None) -> Module:
        """For the whole target, or for only one of its variants."""
        target = self.settings.target
        if variant is not None:
            target = replace(target, name=variant.name, variants=(variant,))
        return build_program(program, replace(self.settings, target=target))

    def build_graphs(self, graphs: Sequence[Graph]) -> Module:
        # A check's marks would keep passes from recognising products.
        if any(self.settings.target.narrowest_for(graph.calling.precision) != "f32" for graph in graphs):
            graphs = [allowing(graph, "f32") for graph in graphs]
        return self.build(graph_program(graphs, self.settings))

    def harness(self, module: Module) -> runners.Harness:
        return link_module(manifest_of(module), files_of(module)[0].parent, self.toolchain)

    def run_graph(self, graph: Graph, feeds: Arrays) -> Arrays:
        return self.run(self.build_graphs([graph]), [Request(None, feeds)])[0]

    def run(self, module: Module, requests: Sequence[Request], repeat: int = 1) -> list[Arrays]:
        """The outputs of each one's last run. `runners.CallFailed` says which one crashed or left its buffers."""
        harness, outputs = self.harness(module) if self.runner else None, list[Arrays]()
        for first in range(0, len(requests), _CALLS_AT_ONCE):
            self.settings.progress("Running", first, len(requests))
            batch = requests[first : first + _CALLS_AT_ONCE]
            signatures = [manifest_of(module).function(each.function) for each in batch]
            bound = [(s, bind(s, each.inputs, dims=each.dims)) for s, each in zip(signatures, batch, strict=True)]
            if self.runner and harness:
                calls = [harness_call(*each, self.threads) for each in bound]
                try:
                    results = runners.run_guarded(self.runner, harness, calls)
                    for _ in range(repeat - 1):
                        results = self.runner.run(harness, calls)
                except runners.CallFailed as failure:
                    failure.call = None if failure.call is None else first + failure.call
                    raise
                for signature, result in zip(signatures, results, strict=True):
                    check_status(signature, result.status)
                arrays = [result.outputs for result in results]
            else:
                for signature, arguments in bound:
                    start = arguments.outputs[-1].copy() if signature.states else None
                    for _ in range(repeat):
                        if start is not None:
                            arguments.outputs[-1][:] = start
                        executor_of(module).call(signature, arguments, self.threads)
                arrays = [arguments.outputs for _, arguments in bound]
            outputs += (arguments.results(filled) for (_, arguments), filled in zip(bound, arrays, strict=True))
        return outputs
