"""Hostile text stays text in Markdown, CSV and XML, as real parsers read them."""

import csv
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.frontends.leaderboard import job, markdown, markup, schema
from kbench.frontends.leaderboard.entries import label
from leaderboard import made
from markdown_it import MarkdownIt

NAMES = {label(words) for words in made.HOSTILE}
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for words in made.HOSTILE:
        made.save_hostile(folder / "runs", words)
    job.from_stored(folder / "runs", folder / "site")
    return folder / "site"


def inline(source):
    return [child for token in PARSER.parse(source) for child in token.children or []]


def test_markdown(out):
    parts = inline((out / "summary.md").read_text())
    assert {part.type for part in parts} == {"text", "code_inline", "strong_open", "strong_close"}
    assert {part.content for part in parts if part.type == "code_inline"} >= NAMES


@given(st.text("`|\\*<>[]()& a\n").map(label).filter(str.strip))
def test_any_text_is_one_code_span_in_one_cell(words):
    parts = inline(f"| a | b |\n| - | - |\n| {markdown.code(words)} | end |")
    assert [part.content for part in parts] == ["a", "b", words, "end"]


def test_a_summary_fits_githubs_limit(out):
    board = schema.load(out / schema.FILE)
    board.boards *= 500
    summary = markdown.render(board)
    assert len(summary.encode()) < 1 << 20 and summary.endswith("The rest is on the site.\n")


def test_csv(out):
    with (out / "leaderboard.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * len(NAMES)
    assert {row["name"] for row in rows} == NAMES - {"=1+1"} | {"'=1+1"}
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))]


def test_junit(out):
    root = ElementTree.parse(out / "junit.xml")
    names = {case.get("name") for case in root.iter("testcase")}
    assert names == {name.replace("\uffff", "\ufffd") for name in NAMES}
    failures = sum(int(suite.get("failures")) for suite in root.iter("testsuite"))
    assert failures == len(list(root.iter("failure"))) == len(NAMES)


@given(st.text("`<>&_/aB \n'"))
def test_a_page_shows_every_character_but_the_backticks_around_code(words):
    prose, name = (
        ElementTree.fromstring(f"<p>{str(html).replace('<wbr>', '<wbr/>')}</p>")
        for html in (markup.prose(words), markup.breakable(words))
    )
    assert (prose.text or "") + "".join(f"`{c.text}`{c.tail or ''}" for c in prose) == words
    assert {child.tag for child in prose} <= {"code"}
    assert "".join(name.itertext()) == words and {child.tag for child in name} <= {"wbr"}


def test_a_linkers_quotes_are_not_code():
    assert "<code>" not in markup.prose("undefined: `first' and `second'")
