"""The site in Chromium, opened from a file. KBENCH_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import pytest
from kbench.formats import folders
from kbench.frontends.leaderboard import job
from kbench.schema import packed, text
from kbench.storage import store
from leaderboard import made

PUBLISHED = Path(__file__).parents[2] / "runs" / "published"
SCREENS = {"desktop": (1200, "light"), "phone": (360, "light"), "dark": (1200, "dark")}
BOARD = '.board[data-problem="sorted"]'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out, runs = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("runs")
    if PUBLISHED.is_dir():
        shutil.copytree(PUBLISHED, runs / "published")
    for name, time in (("kernel10", 25), ("kernel9", 50), ("kernel11", 50.1), ("slow", 2000)):
        made.save(runs, name, time, problem="sorted")
    made.save(runs, "torch", 10, problem="sorted", ranked=False, unranked_reason="it has no kernel")
    made.save(runs, "wrong", problem="sorted", status="incorrect", summary="Half is wrong.")
    for number, time in enumerate((30, 60, 110, 150)):
        made.save(runs / "batch" / "verdicts", "sample_0", time, problem=f"task{number}")
    made.save_trajectory(runs / "agent", [None, 0.8, 1.6, None, 1.2, 2.4])
    for words in made.HOSTILE:
        made.save_hostile(runs, words)
    made.save_trajectory(runs / "<b>agent", [2.0], model=made.HOSTILE[0], problem=made.HOSTILE[1])
    return out, job.from_stored(runs, out)


@pytest.fixture
def page(browser, site):
    """The index. Any error, and any request beyond the site's folder, fails the test."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(site[0].as_uri()) or faults.append(r.url))
    page.goto((site[0] / "index.html").as_uri())
    yield page
    page.close()
    assert not faults


def names(page):
    return page.locator(f"{BOARD} tr:visible td.name").all_inner_texts()


def entries(site):
    return [entry for board in site[1].boards for entry in board.entries]


def test_ranking_shows_ties_reasons_and_the_floor(page):
    assert page.locator(f"{BOARD} td.rank").all_inner_texts() == ["1", "=2", "=2", "4", "–", "–"]
    assert page.locator(f"{BOARD} td.floor").first.inner_text() == "1.25×"
    reasons = page.locator(f"{BOARD} td.why").all_inner_texts()
    assert reasons == ["unranked it has no kernel", "incorrect Half is wrong."]


def test_sorting(page):
    page.click(f"{BOARD} th.name button")
    assert names(page)[:3] == ["kernel9", "kernel10", "kernel11"]
    page.click(f"{BOARD} th.time button")
    assert names(page)[:4] == ["kernel10", "kernel9", "kernel11", "slow"]
    page.click(f"{BOARD} th.time button")
    assert names(page) == ["slow", "kernel11", "kernel9", "kernel10", "torch", "wrong"]


def test_filtering(page):
    page.fill("[name=words]", "KERNEL1")
    assert names(page) == ["kernel10", "kernel11"]
    page.fill("[name=words]", "")
    page.select_option("[name=kind]", "failed")
    page.select_option("[name=problem]", "sorted")
    assert names(page) == ["wrong"]
    assert page.locator(".board:visible").count() == 1
    page.select_option("[name=card]", made.HOSTILE[1])
    assert page.locator("#nothing").is_visible()


def test_runs_and_agents_are_plotted(page):
    row = page.locator(".curves tr", has_text="batch").locator("td").all_inner_texts()
    assert row[1:8] == ["4 of 4", "100%", "100%", "75%", "50%", "50%", "25%"]
    attempt = page.locator(".attempt", has_text="2.40×")
    heights = [dot.bounding_box()["y"] for dot in attempt.locator(".dot").all()]
    assert sorted(range(4), key=lambda turn: -heights[turn]) == [0, 2, 1, 3]
    assert attempt.locator(".cross").count() == 2
    attempt.locator("a").click()
    assert page.locator(".headline dd").first.inner_text().startswith("2.40×")


def test_a_verdicts_page(page):
    page.click(f"{BOARD} >> text=kernel10")
    assert page.locator("#timing .dot").count() == 60
    assert "2.0e-05 of 1.0e-04" in page.inner_text("#cases")
    assert "25.0 µs" in page.inner_text("#kernels")
    assert page.text_content(".source") == made.SOURCE
    assert page.locator(".source .keyword").first.inner_text() == "class"


def test_published_verdicts_are_shown(page, site):
    if not store.find(PUBLISHED):
        pytest.skip("runs/published holds no verdict")
    assert not site[1].skipped
    shown = {entry.id: entry for entry in entries(site)}
    published = [run for run in store.find(PUBLISHED) if run.name in shown]
    assert published
    for run in published:
        verdict = store.load(run)
        page.goto((site[0] / shown[run.name].page).as_uri())
        files = packed.texts(folders.stored_source(run)).values()
        assert page.locator(".source").all_text_contents() == list(files)
        assert page.locator("#timing .chart").count() == len(verdict.timings)
        assert page.locator("#kernels tbody tr").count() == len(verdict.kernels)


def test_hostile_text_stays_text(page, site):
    intruders = "img, main b:not(.notes b), [onload], [onmouseover], script:not([src])"
    assert page.locator(intruders).count() == 0
    assert made.HOSTILE[0] in page.locator("td.name a").all_inner_texts()
    page.set_viewport_size({"width": 360, "height": 800})
    seen = []
    for entry in entries(site):
        page.goto((site[0] / entry.page).as_uri())
        assert page.locator(intruders).count() == 0
        assert page.evaluate("window.hacked") is None
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        seen += page.locator(".log").all_text_contents()
    assert {text.printable(words) for words in made.HOSTILE} <= set(seen)


@pytest.mark.parametrize("screen", SCREENS)
def test_it_fits_the_screen_and_follows_the_theme(page, site, screen):
    width, scheme = SCREENS[screen]
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    best = next(b for b in site[1].boards if b.contest.problem in ("add_rmsnorm", "sorted"))
    for name, path in (("index", "index.html"), ("verdict", best.entries[0].page)):
        page.goto((site[0] / path).as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        red = page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (red < 50) == (scheme == "dark")
        if folder := os.environ.get("KBENCH_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{screen}.png", full_page=True)
