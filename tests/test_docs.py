"""The manual against the repository and the command line."""

import argparse
import re
import shlex
from pathlib import Path

import pytest

from opkiln.cli import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=[str(page.relative_to(ROOT)) for page in PAGES])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(parser):
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings[:1])
        if isinstance(action, argparse._SubParsersAction):
            flags.update(*map(flags_of, action.choices.values()))
    return flags


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_every_flag_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    flags = flags_of(make_parser()) - {"-h"}
    assert {flag for flag in flags if not re.search(rf"(?<![\w-]){flag}(?![\w-])", manual)} == set()


def test_the_commands_shown_parse():
    blocks = re.findall(r"(?s)```(?:sh|console)\n(.*?)```", "".join(page.read_text() for page in PAGES))
    lines = re.findall(r"(?m)^(?:\$ )?opkiln (.*)", "".join(blocks))
    assert lines
    for line in lines:
        make_parser().parse_args(shlex.split(line, comments=True))
