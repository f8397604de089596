"""`bench --profile`, and the pages of `bench` and `tune`."""

import re
import subprocess
from collections import Counter
from html.parser import HTMLParser

import pytest
from support.browser import chromium_command
from support.networks import convolutions
from support.tuning import CPU_FAMILIES, choice, keep_few_candidates, saved, sites_in, tuning_file

from opkiln.cli import main
from opkiln.cli.options import REPORT_MARK
from opkiln.codegen.ownership import is_own

NAME = '</title></svg><script>document.title="run"</script><img src="x">&amp; \x1b[2J é'
SHOWN = NAME.replace("\x1b", "\\x1b")
SECTIONS = ["Roofline", "Time per layer", "Peers", "Workspace", "Tuning"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def check_page(text, drawings):
    page = Page(text)
    assert [text for text in page.texts if text in SECTIONS] == SECTIONS
    assert page.tags["svg"] == drawings and page.tags["circle"] and page.tags["rect"]
    assert not page.tags["script"] and not page.tags["img"] and "url(" not in text
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert not re.search(r"\b(nan|inf)\b", str(page.attributes))
    return page


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = convolutions(16)
    model.graph.node[2].name = model.graph.node[2].output[0] = model.graph.node[3].input[0] = NAME
    return saved(model, tmp_path_factory.mktemp("named") / "<b>.onnx")


@pytest.mark.needs("chromium")
def test_a_profile_names_every_layer_and_its_page_keeps_them_text(source, tmp_path, capsys):
    site = next(site for site in sites_in(source) if NAME in site.layers)
    tuning, path = tuning_file(tmp_path / "t.jsonl", choice(site, result="timed"), choice(site)), tmp_path / "r.html"
    flags = ["--profile", "--report", path, "--tuning", tuning, "--repeat", 2, "--threads", 2]
    assert main(["bench", str(source), *map(str, flags)]) == 0
    printed = capsys.readouterr().out
    assert "tuned 1 of" in printed and "\x1b" not in printed
    peaks = re.search(r"float32 (\S+) GMAC/s, int8 (\S+) GMAC/s, cache (\S+) GB/s, memory (\S+) GB/s", printed)
    assert all(float(peak.replace(",", "")) > 0 for peak in peaks.groups())
    rows = re.findall(r"^ +[\d,.]+ +([\d.]+)% .*", printed, re.MULTILINE)
    assert sum(map(float, rows)) == pytest.approx(100, abs=0.5)
    assert rows == sorted(rows, key=float, reverse=True)
    assert all(layer in printed for layer in ("stem", SHOWN, "mix", "pool"))

    command = [*chromium_command(tmp_path / "browser"), "--dump-dom", path.as_uri()]
    rendered = subprocess.run(command, capture_output=True, encoding="utf-8")
    for text in (path.read_text(encoding="utf-8"), rendered.stdout):
        page = check_page(text, drawings=4)
        assert page.tags["circle"] == len(rows) and SHOWN in page.texts and page.texts.count("<b>.onnx") == 2


def test_the_page_of_a_search(source, tmp_path, monkeypatch):
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 1)
    path = tmp_path / "r.html"
    assert main(["tune", str(source), "-o", str(tmp_path / "t.jsonl"), "--seconds=3000", "--report", str(path)]) == 0
    assert "before us" in check_page(path.read_text(encoding="utf-8"), drawings=4).texts


def test_the_page_of_an_operator_list(tmp_path):
    (source := tmp_path / "ops.toml").write_text('format = 1\n[ops.swish]\nop = "hardswish"\nshape = ["rows", 64]\n')
    assert main(["bench", str(source), "--repeat=2", "--report", str(path := tmp_path / "r.html")]) == 0
    assert "swish" in check_page(path.read_text(encoding="utf-8"), drawings=2).texts
    assert is_own(path, REPORT_MARK)  # so the next run may replace it
