"""The shim's matrix instructions against the layouts in NVIDIA's CUTLASS, which are read from its headers."""

import itertools
import re
from ast import literal_eval
from importlib.metadata import distribution

import pytest


def header(name):
    path = distribution("nvidia-cutlass").locate_file(f"cutlass_library/source/include/cute/atom/{name}.hpp")
    return path.read_text(encoding="utf-8")


def layout_in(text, instruction, name):
    """From (lane, value) to an offset. Traits may inherit it, or name one that several share."""
    from pycute import Layout

    traits = re.search(rf"_Traits<{instruction}>\s*(?:: \w+_Traits<(\w+)>\s*)?{{(.*?)}};", text, re.DOTALL)
    if traits[1]:
        return layout_in(text, traits[1], name)
    written = re.search(rf"using {name}\s*= (.*?);", traits[2], re.DOTALL)[1]
    if not written.startswith("Layout"):
        written = re.search(rf"using {written}\s*= (.*?);", text, re.DOTALL)[1]
    return Layout(*literal_eval(re.sub(r"[A-Za-z_\s]", "", written).replace("<", "(").replace(">", ")")))


@pytest.mark.parametrize(
    ("instruction", "packed"),
    [
        ("SM80_16x8x32_S32S8S8S32_TN", 4),
        ("SM80_16x8x16_F32F16F16F32_TN", 2),
        ("SM80_16x8x16_F32BF16BF16F32_TN", 2),
        ("SM80_16x8x8_F32TF32TF32F32_TN", 1),
    ],
)
def test_fragments(built_shim, instruction, packed):
    """CUTLASS counts a matrix's elements column by column."""
    for matrix, rows, values in (("A", 16, 4 * packed), ("B", 8, 2 * packed), ("C", 16, 4)):
        theirs = layout_in(header("mma_traits_sm80"), instruction, f"{matrix}Layout")
        assert theirs.size() == 32 * values
        for lane, value in itertools.product(range(32), range(values)):
            row, column = built_shim.layout("element_of", ord(matrix), packed, lane, value)
            assert row + rows * column == theirs(lane, value)


def test_matrix_loads(built_shim):
    """Both layouts number the bits that are moved."""
    text = header("copy_traits_sm75")
    source, target = (layout_in(text, "SM75_U32x4_LDSM_N", name) for name in ("SrcLayout", "DstLayout"))
    for lane, register in itertools.product(range(32), range(4)):
        naming_lane, word = built_shim.layout("source_of", lane, register)
        assert source(naming_lane, 32 * word) == target(lane, 32 * register)
