"""What a test may need besides Python and a C compiler, and whether this machine has it."""

import os
import shutil
from functools import cache
from pathlib import Path

from opkiln.errors import MissingTool
from opkiln.targets.cuda import find_cuda_tool
from opkiln.targets.host import host_processor
from opkiln.targets.table import TARGETS
from opkiln.targets.toolchain import Toolchain

SHARED = Path(os.environ["OPKILN_SHARED"]) if os.environ.get("OPKILN_SHARED") else None

_OF_FIXTURES = {"built_shim": ("nvcc", "g++"), "device": ("nvcc", "g++"), "gpu": ("nvcc",), "sshd": ("ssh", "sshd")}


def in_shared(*patterns):
    """None without the folder. The tests that use them are marked `shared`."""
    return sorted(path for pattern in patterns for path in SHARED.glob(pattern)) if SHARED else []


def parameters_of(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [value for value in values if isinstance(value, str)]


def lacks_of(item):
    """Why the test cannot run here, by its markers, its fixtures and the targets among its parameters."""
    needs = [need for marker in item.iter_markers("needs") for need in marker.args]
    needs += [need for fixture in item.fixturenames for need in _OF_FIXTURES.get(fixture, ())]
    if not item.get_closest_marker("builds_nothing"):
        needs += [value for value in parameters_of(item) if value in TARGETS]
    reasons = list(dict.fromkeys(filter(None, map(_lack, needs))))
    if item.get_closest_marker("shared") and not SHARED:
        reasons.append("OPKILN_SHARED names no folder of real models and cases")
    return reasons


@cache
def _lack(need):
    """`need` is a program, `qemu` for this machine's own architecture, or a target that is to be built and run."""
    try:
        if need in ("cuda", "nvcc"):
            find_cuda_tool("nvcc", "for this test")
            return None
        if need in TARGETS:
            least = Toolchain.find(TARGETS[need]).target.cpus[-1]
            return None if host_processor().runs(least) else _lack(least.architecture.emulator)
    except MissingTool as error:
        return str(error)
    program = host_processor().architecture.emulator if need == "qemu" else need
    return None if shutil.which(program) or shutil.which(program, path="/usr/sbin") else f"{program} is not installed"
