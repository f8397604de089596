"""The generated text, which people read. `pytest --refresh-golden` rewrites the files."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.functions import add_square_less_one, double_rows, neighbour_sums

from opkiln.codegen.emit.driver import Driver
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.manifest import Manifest, read_manifest
from opkiln.codegen.program import Port
from opkiln.targets.machines import ARM64_NEON

GOLDEN = Path(__file__).with_name("golden")


def texts():
    rows = double_rows(ARM64_NEON)
    rows = replace(rows, inputs=[Port("input:0", "uint8", ("rows", 16), (80, 1), 0.5, 128)])
    variants = {ARM64_NEON: [neighbour_sums(ARM64_NEON, bands=3), rows, add_square_less_one(ARM64_NEON)]}
    manifest = Manifest.of("net", "arm64-neon", "aarch64-linux-gnu", variants)
    calls = [call for function in variants[ARM64_NEON] for call in function.calls]
    driver = Driver(manifest, variants, {call.kernel: f"net_kernel{i}" for i, call in enumerate(calls)}, profile=False)
    return {"net.h": header_text(manifest, 4096), "net.c": driver.text, "net.json": manifest.text()}


@pytest.mark.parametrize("name", ["net.h", "net.c", "net.json"])
def test_text_is_as_last_reviewed(name, request):
    text = texts()[name]
    if request.config.getoption("--refresh-golden"):
        (GOLDEN / name).write_text(text, encoding="ascii")
    assert text == (GOLDEN / name).read_text(encoding="ascii")


def test_a_manifest_reads_back_as_it_was_written():
    assert read_manifest(GOLDEN / "net.json").text() == texts()["net.json"]
