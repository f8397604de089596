"""Building graphs, and running modules between guard pages with poisoned outputs and workspace."""

from opkiln.building import build_source
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.settings import Settings
from opkiln.codegen.status import describe_status
from opkiln.runtime.arguments import bind
from opkiln.runtime.executors import harness_call, link_module
from opkiln.runtime.module import files_of, manifest_of
from opkiln.targets.runners import open_runner, run_guarded
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain


def settings_for(target="host", name="net", **options):
    """`target` is a name or a `Target`."""
    return Settings(name, resolve_target(target) if isinstance(target, str) else target, **options)


def compile_graph(graph, target="host", **options):
    """A module from the internal graph, or from any other source. `options` are fields of `Settings`."""
    return build_source(graph, SizeRequest(), settings_for(target, **options), print)


def run_all_fenced(module, calls, threads=1, runner=None, target=None):
    """The outputs of each (function, feeds) pair, from one process. A stray access or a missed write raises."""
    manifest = manifest_of(module)
    toolchain = Toolchain.find(target or resolve_target(manifest.target))
    harness = link_module(manifest, files_of(module)[0].parent, toolchain)
    signatures = [manifest.function(function) for function, _ in calls]
    jobs = [harness_call(s, bind(s, feeds), threads) for s, (_, feeds) in zip(signatures, calls, strict=True)]
    results = run_guarded(runner or open_runner(toolchain), harness, jobs)
    for job, result in zip(jobs, results, strict=True):
        assert result.status == 0, f"{job.symbol} returned {describe_status(result.status)}"
    return [job.results(result.outputs) for job, result in zip(jobs, results, strict=True)]


def run_fenced(module, feeds, function=None, **options):
    (outputs,) = run_all_fenced(module, [(function, feeds)], **options)
    return outputs


def run_compiled(graph, feeds, target="host", threads=1, **options):
    """The graph's outputs by name, compiled for the target and run here or under QEMU."""
    target = settings_for(target).target
    return run_fenced(compile_graph(graph, target, **options), feeds, threads=threads, target=target)
