import importlib.metadata
import tomllib
from pathlib import Path

import pytest
from kbench.client import health
from kbench.devices import cards
from kbench.errors import MachineError
from packaging.requirements import Requirement


def finding(part):
    return next(found for found in health.examine() if found.part == part)


@pytest.mark.parametrize(
    ("driver", "torch", "state"),
    [
        ("12.8", "13.0", "broken"),
        ("12.4", "12.8", "limited"),
        ("12.8", "12.8", "ok"),
        ("12.10", "12.9", "ok"),
        ("13.0", "12.8", "ok"),
    ],
)
def test_the_driver_is_held_against_torchs_cuda(monkeypatch, driver, torch, state):
    monkeypatch.setattr(cards, "gpus", lambda: [cards.Card("cuda", "0", "H100", "9.0", driver)])
    monkeypatch.setattr(health, "_torch_cuda", lambda: torch)
    card = finding("card")
    assert card.state == state and ("Update the driver" in card.remedy) == (state != "ok")


def test_a_driver_error_is_shown(monkeypatch):
    def gpus():
        raise MachineError("cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")

    monkeypatch.setattr(cards, "gpus", gpus)
    card = finding("card")
    assert card.state == "broken" and "DRIVER_MISMATCH" in card.found


@pytest.mark.parametrize(
    ("version", "state"),
    [("2.11.0", "ok"), ("2.14.1+cu130", "ok"), ("2.99.0a0+git1", "limited"), ("3.0.0", "limited")],
)
def test_a_newer_torch_installs_and_gets_a_warning(monkeypatch, version, state):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (pin,) = (pin for pin in map(Requirement, project["dependencies"]) if pin.name == "torch")
    assert pin.specifier.contains(version, prereleases=True)
    monkeypatch.setattr(cards, "gpus", list)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert finding("torch").state == state
