"""Small C functions, right and wrong, for testing runners without compiling a model."""

import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from opkiln.targets.runners import Entry, Invocation, link_harness
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

SOURCE = Path(__file__).with_suffix(".c")
X = np.arange(1, 7, dtype=np.float32)


def link_specimens(folder, target="host", cc=None):
    toolchain = Toolchain.find(resolve_target(target), cc)
    names = re.findall(r"^(?:SPECIMEN|AFTER_TWICE)\((\w+)", SOURCE.read_text(encoding="utf-8"), re.MULTILINE)
    entries = [Entry(f"{name}_run", f"{name}_workspace_bytes", "specimens_supported", 2, 1) for name in names]
    entries = [
        replace(e, supported_symbol="specimens_unsupported") if e.symbol == "too_new_run" else e for e in entries
    ]
    library = toolchain.compile(SOURCE, folder / "specimens.o", ["-O0"])
    return toolchain, link_harness(toolchain, [library], entries, folder)


def call_of(name, x=X, **options):
    return Invocation(f"{name}_run", [x], [np.empty_like(x)], [x.size], **options)


def waiting_call(log):
    """A call that writes its process id to the file `log`, and hangs if it is the first to do so."""
    return Invocation("waits_once_run", [np.frombuffer(bytes(log) + b"\0", np.uint8)], [np.empty(3, np.float32)], [3])


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def waiting_process(log):
    return int(wait_until(lambda: log.exists() and log.read_text().strip(), "the job to start"))
