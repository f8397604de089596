"""Telling the files that opkiln wrote, in this release or an earlier one, from files that it must not replace."""

import mmap
import re
from pathlib import Path

from opkiln.errors import InvalidArgument


def is_own(path: Path, mark: str) -> bool:
    """`mark` is a regular expression that is found in every file of the kind which opkiln writes there."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(mark.encode(), content))


def check_replaceable(path: Path, mark: str) -> None:
    """An empty file, such as `mktemp` makes, holds nothing to lose."""
    if path.exists() and not (path.is_file() and not path.stat().st_size) and not is_own(path, mark):
        raise InvalidArgument(
            f"{path} would be replaced, and is not as opkiln wrote it there; move or remove it, or choose another place"
        )
