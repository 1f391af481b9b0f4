"""What the wheel holds. `make package` installs it and judges with it."""

import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
HOMES = {
    "harness/kbench": "kbench",
    "problems": "kbench/_data/problems",
    "solutions": "kbench/_data/solutions",
    "template": "kbench/_data/template",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("dist"))
    (file,) = WheelBuilder(str(ROOT)).build(directory=folder, versions=["standard"])
    with zipfile.ZipFile(file) as opened:
        yield opened


def metadata(wheel, name):
    (path,) = (path for path in wheel.namelist() if path.endswith(f".dist-info/{name}"))
    return wheel.read(path).decode()


def test_it_holds_every_file_of_the_harness_problems_and_solutions_and_no_other(wheel):
    expected = {
        f"{home}/{file.relative_to(ROOT / folder)}"
        for folder, home in HOMES.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert "kbench/_data/problems/add_rmsnorm/problem.toml" in expected
    assert {path for path in wheel.namelist() if ".dist-info/" not in path} == expected


def test_it_installs_the_command_anywhere(wheel):
    assert "kbench = kbench.frontends.cli:main" in metadata(wheel, "entry_points.txt")
    assert "Tag: py3-none-any" in metadata(wheel, "WHEEL")
