"""Running built code in a process of its own: here, under QEMU, Wine or Node, over ssh or on TVM RPC devices.

harness = link_harness(toolchain, [archive], entries, folder)
with open_runner(toolchain, ssh="board") as runner:
    (result,) = runner.run(harness, [Invocation(symbol, inputs, outputs)], Timing(), time_limit=5)
"""

from opkiln.errors import InvalidArgument
from opkiln.targets.host import host_processor, host_system
from opkiln.targets.runners.addresses import Address
from opkiln.targets.runners.base import CallFailed, Crashed, DeviceLost, Runner, TimedOut
from opkiln.targets.runners.board import BoardRunner
from opkiln.targets.runners.guarded import run_guarded
from opkiln.targets.runners.harness import Entry, Harness, Timers, link_harness, web_harness
from opkiln.targets.runners.jobs import Invocation, Placement, Result, Timing
from opkiln.targets.runners.local import NativeRunner, QemuRunner
from opkiln.targets.runners.node import NodeRunner
from opkiln.targets.runners.ssh import SshRunner
from opkiln.targets.runners.wine import WineRunner
from opkiln.targets.systems import LINUX, WINDOWS
from opkiln.targets.toolchain import Toolchain

__all__ = [
    "BoardRunner",
    "CallFailed",
    "Crashed",
    "DeviceLost",
    "Entry",
    "Harness",
    "Invocation",
    "NativeRunner",
    "NodeRunner",
    "Placement",
    "QemuRunner",
    "Result",
    "Runner",
    "TimedOut",
    "Timers",
    "Timing",
    "WineRunner",
    "link_harness",
    "open_runner",
    "run_guarded",
    "web_harness",
]


def open_runner(
    toolchain: Toolchain, *, ssh: str | None = None, tracker: str | None = None, key: str | None = None
) -> Runner:
    """The device that is named, else this machine: natively if it has the architecture, and under QEMU if not."""
    if (tracker is None) != (key is None):
        raise InvalidArgument("--tracker HOST:PORT and --key KEY go together; give both")
    if ssh is not None and tracker is not None:
        raise InvalidArgument("--ssh and --tracker each name a device; give one of them")
    if not toolchain.target.cpus:
        if tracker is not None:
            raise InvalidArgument(f"the target {toolchain.target.name} runs here or with --ssh, and not with --tracker")
        return NativeRunner() if ssh is None else SshRunner(ssh)
    if toolchain.target.architecture.runs_in_javascript:
        if ssh is not None or tracker is not None:
            raise InvalidArgument(f"the target {toolchain.target.name} runs only under this machine's Node")
        return NodeRunner()
    if (ssh is not None or tracker is not None) and toolchain.system.kernel != LINUX.kernel:
        raise InvalidArgument(f"devices run Linux or Android, and this is built for {toolchain.system.title}")
    if ssh is not None:
        return SshRunner(ssh)
    if tracker is not None and key is not None:
        address = Address.parse(tracker)
        from opkiln.targets.runners.rpc import RpcRunner  # imports TVM

        return RpcRunner(toolchain, address, key)
    return _local_runner(toolchain)


def _local_runner(toolchain: Toolchain) -> Runner:
    target, system = toolchain.target, toolchain.system
    if board := target.cpus[0].board:
        return BoardRunner(board)
    is_own_system = system.kernel == host_system().kernel
    if is_own_system and host_system() == LINUX:
        return QemuRunner() if target.is_emulated else NativeRunner()
    if target.architecture == host_processor().architecture and (is_own_system or system == WINDOWS):
        return NativeRunner() if is_own_system else WineRunner()
    raise InvalidArgument(
        f"this machine cannot run {target.name} code for {system.title}; run it on such a machine, "
        f"or check the same kernels with --system {host_system()}"
    )
