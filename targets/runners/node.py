"""Running WebAssembly under Node, whose engine is also Chrome's."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from opkiln.errors import Error, InvalidArgument, MissingTool
from opkiln.targets import host
from opkiln.targets.runners.base import ProcessExit, Runner
from opkiln.targets.runners.harness import Harness
from opkiln.targets.runners.jobs import Invocation
from opkiln.targets.runners.local import run_process
from opkiln.targets.tools import find_tool, run_tool

_OLDEST = 18
_WITH_RELAXED_SIMD_BEHIND_A_FLAG = 20  # earlier ones have a draft of it, with other meanings
_NEWER = "install a later one from nodejs.org"


class NodeRunner(Runner):
    place = "under Node"

    @property
    def processor_name(self) -> str:
        return f"V8 on {host.host_processor().name}"

    @cached_property
    def command(self) -> list[str]:
        """Node, with relaxed SIMD if it has that."""
        node = find_tool(["node", "nodejs"], "nodejs", "to run WebAssembly on this machine")
        version = int(run_tool([node, "--version"]).strip().lstrip("v").partition(".")[0])
        if version < _OLDEST:
            raise MissingTool(f"{node} is Node {version}, and WebAssembly modules need {_OLDEST}; {_NEWER}")
        return [node, *["--experimental-wasm-relaxed-simd"] * (version == _WITH_RELAXED_SIMD_BEHIND_A_FLAG)]

    def require_threads(self, threads: int) -> None:
        if threads > 1:
            raise InvalidArgument("a WebAssembly module runs on one thread; leave threads out")

    def _execute(self, harness: Harness, job: bytes, time_limit: float) -> ProcessExit:
        # V8 would otherwise start with quickly made code, and replace it while it is timed.
        arguments = ["--no-liftoff", str(Path(__file__).with_name("harness.mjs")), str(harness.path)]
        return run_process([*self.command, *arguments], job, time_limit)

    def _explain(self, ended: ProcessExit, harness: Harness, calls: Sequence[Invocation], time_limit: float) -> Error:
        if "\nopkiln-harness unsupported " in ended.errors:
            return InvalidArgument(f"this Node lacks instructions of the target {harness.target}; {_NEWER}")
        return super()._explain(ended, harness, calls, time_limit)
