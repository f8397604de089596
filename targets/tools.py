"""Running the programs that opkiln relies on, with errors that say what to install."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opkiln.errors import Error, MissingTool


def find_tool(names: Sequence[str], package: str, purpose: str) -> str:
    """The path of the first of `names` that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise MissingTool(f"{names[0]} is needed {purpose} but was not found; on Debian or Ubuntu: apt install {package}")


def run_tool(command: Sequence[str | Path], cwd: Path | None = None) -> str:
    """Run a program to its end, and return what it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        kind = MissingTool if isinstance(error, FileNotFoundError) else Error
        raise kind(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode:
        raise Error(f"this command failed with status {done.returncode}:\n  {shlex.join(words)}\n{done.stderr.strip()}")
    return done.stdout
