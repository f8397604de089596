"""A GPU made of fibers on the CPU. With it as nvcc and as the driver, opkiln's own code runs unchanged."""

import ctypes
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from opkiln.targets.cuda import find_cuda_tool
from opkiln.targets.tools import run_tool

_SOURCES = Path(__file__).parent

# The sanitizers' own libraries are not linked: memory.cpp defines their hooks.
_KERNEL_FLAGS = """-std=c++17 -O1 -fPIC -w -ffp-contract=off -fno-strict-aliasing -fno-exceptions
-fno-threadsafe-statics
-fsanitize=thread,alignment,bounds --param=tsan-instrument-func-entry-exit=0 -fno-tree-loop-distribute-patterns"""


def _cuda_headers():
    command = [find_cuda_tool("nvcc", "for CUDA's headers"), "--dryrun", "-c", "any.cu"]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [f"-I{path}" for path in dict.fromkeys(re.findall(r'"(?:-I)?([^"]+/include(?:/cccl)?)"', steps))]


class _Element(ctypes.Structure):
    _fields_ = (("outer", ctypes.c_int), ("inner", ctypes.c_int))


class Shim:
    def __init__(self, folder):
        self.folder, self.library, self.nvcc = folder, folder / "libshim.so", folder / "nvcc"
        headers = [*_cuda_headers(), f"-I{_SOURCES}"]
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic"]
        run_tool(["g++", *options, *headers, *sorted(_SOURCES.glob("*.cpp")), "-o", self.library])
        (folder / "libcuda.so.1").symlink_to(self.library)
        shutil.copy(_SOURCES / "nvcc.sh", self.nvcc)
        shutil.copy(_SOURCES / "inline_ptx.pl", folder)
        flags = [*_KERNEL_FLAGS.split(), *headers]
        run_tool(["g++", *flags, "-x", "c++-header", _SOURCES / "kernel_side.h", "-o", folder / "kernel_side.h.gch"])
        (folder / "flags").write_text(shlex.join([*flags, "-include", str(folder / "kernel_side.h")]), encoding="utf-8")
        (folder / "headers").write_text(shlex.join(headers), encoding="utf-8")
        self._hooks = ctypes.CDLL(str(self.library))

    @property
    def environment(self):
        """For a subprocess."""
        return {"CUDACXX": str(self.nvcc), "LD_LIBRARY_PATH": str(self.folder)}

    @property
    def blocking_calls(self):
        """How often anyone has allocated or waited."""
        return self._hooks.shim_blocking_calls()

    @property
    def wide_accesses(self):
        """How many 128-bit loads and stores have reached global memory."""
        return self._hooks.shim_wide_accesses()

    @property
    def overlaps(self):
        """How many captured kernels have not waited for the one before."""
        return self._hooks.shim_overlaps()

    def bank_conflicts(self, run):
        """The cycles that `run` loses in the shared memory that launches provide."""
        self._hooks.shim_count_conflicts(True)
        try:
            run()
        finally:
            lost = self._hooks.shim_count_conflicts(False)
        return lost

    def layout(self, function, *arguments):
        """Where its matrix instructions take an element to be."""
        (hook := self._hooks[f"shim_{function}"]).restype = _Element
        element = hook(*arguments)
        return element.outer, element.inner

    def reset_device(self):
        self._hooks.shim_reset_device()
