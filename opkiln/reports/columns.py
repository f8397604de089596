"""Tables for a terminal."""

from collections.abc import Container, Iterator, Sequence


def in_columns(rows: Sequence[Sequence[str]], figures: Container[int] = (), indent: str = "") -> Iterator[str]:
    """A line for each row. The columns in `figures` are aligned right, and the others left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in figures else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield indent + "  ".join(cells).rstrip()


def printable(text: str) -> str:
    """Control characters in a name would move a terminal's cursor."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
