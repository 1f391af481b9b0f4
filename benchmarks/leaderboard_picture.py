"""Take the manual's picture of the site, down to its fourth board.

make site && python benchmarks/leaderboard_picture.py
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH, BOARDS, MARGIN = 1100, 4, 12
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--site", type=Path, default=Path("site"))
    parser.add_argument("--out", type=Path, default=Path("docs/site.png"))
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        page.goto((arguments.site / "index.html").absolute().as_uri())
        last = page.locator(".board").all()[:BOARDS][-1].bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + MARGIN}
        page.screenshot(path=arguments.out, clip=clip, full_page=True)


if __name__ == "__main__":
    main()
