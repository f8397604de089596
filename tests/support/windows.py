"""zig takes over a minute to compile the start-up code of Windows programs, so the tests link theirs with MinGW."""

import pytest

MINGW = "x86_64-w64-mingw32-gcc"
NEEDS_WINE = pytest.mark.needs("wine", "wineserver", MINGW)
