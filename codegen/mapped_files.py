"""Large files of weights are mapped, so that a build does not hold each weight both as stored and as packed."""

import mmap
from pathlib import Path
from weakref import WeakValueDictionary

LEAST_MAPPED_BYTES = 256 << 20  # a smaller file is read, and may then be changed while its graph lives

_mapped = WeakValueDictionary[tuple[int, ...], mmap.mmap]()


def mapped(path: Path) -> mmap.mmap:
    """It lasts as long as any array that lies in it."""
    status = path.stat()
    if (found := _mapped.get(key := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))) is None:
        with path.open("rb") as file:
            found = _mapped[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return found


def release_pages() -> None:
    """Of every mapped file. Those that are needed again are read again."""
    for mapping in list(_mapped.values()) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)
