"""A build that may use what has been prepared for the machine."""

from dataclasses import dataclass
from pathlib import Path

from kbench.build.fast.prelude import NATIVE, Light
from kbench.build.job import Job


@dataclass(frozen=True)
class FastJob(Job):
    light: Light | None
    full: Path | None

    @property
    def prepared(self) -> list[Path]:
        folders = [self.light.folder] if self.light else []
        return folders + ([self.full.parent] if self.full else [])

    @property
    def link_support(self) -> tuple[list[str], list[str]]:
        if not self.light:
            return [], []
        trim = f"-Wl,--gc-sections,--version-script={NATIVE / 'exports.map'}"
        objects = [str(self.light.runtime), str(self.light.crash_handler), trim]
        return objects, [f"-L{self.light.stand_ins}", "-Wl,--no-as-needed"]
