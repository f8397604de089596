"""Running the programs that opkiln relies on, with errors that say what to install."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from opkiln.errors import Error, MissingTool


def find_tool(names: Sequence[str], package: str, purpose: str) -> str:
    """The path of the first of `names` that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise MissingTool(f"{names[0]} is needed {purpose} but was not found; on Debian or Ubuntu: apt install {package}")


def run_tool(command: Sequence[str | Path], cwd: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
    """Run a program to its end, with more `variables` in its environment, and return what it printed."""
    words = [str(word) for word in command]
    pipe, environment = subprocess.PIPE, {**os.environ, **(variables or {})}
    try:
        tool = subprocess.Popen(
            words,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        kind = MissingTool if isinstance(error, FileNotFoundError) else Error
        raise kind(f"cannot run {words[0]}: {error.strerror}") from error
    with tool:
        try:
            printed, complaints = tool.communicate()
        except BaseException:
            tool.terminate()  # a compiler that is killed instead leaves its temporary files
            tool.wait()
            raise
    if tool.returncode:
        raise Error(f"this command failed with status {tool.returncode}:\n  {shlex.join(words)}\n{complaints.strip()}")
    return printed
