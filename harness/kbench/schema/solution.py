"""A solution as the code that runs, once it has been taken out of what was submitted."""

from collections.abc import Collection
from pathlib import PurePosixPath

from pydantic import BaseModel, ConfigDict

MAIN_FILE = "kbench_solution.py"  # What the main file is called while it runs.
MODEL_CLASS = "ModelNew"
MAX_FILES = 1000


class Solution(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    files: dict[str, str]
    """Texts by their relative paths."""
    data: dict[str, str] = {}
    """The other files, in Base64."""
    main: str = MAIN_FILE
    """The file that is imported."""
    entry: str = MODEL_CLASS
    """The class or the function that it defines."""
    destinations: bool | None = None
    """Whether the function takes its outputs after its inputs. None: its signature tells."""
    author: str = ""

    @property
    def text(self) -> str:
        return "\n".join(self.files.values())


def check_paths(paths: Collection[str]) -> None:
    """Raises ValueError unless they can be the files of one folder."""
    if len(paths) > MAX_FILES:
        raise ValueError(f"there are more than {MAX_FILES} files")
    folders = set()
    for path in paths:
        parts = path.split("/")
        if {"", ".", ".."} & set(parts) or not path.isprintable() or len(path.encode()) > 200:
            raise ValueError(f"{path[:200]!r} is not a plain path inside the folder")
        folders |= set(map(str, PurePosixPath(path).parents))
    seen = set()
    for path in paths:
        if path in seen or path in folders:
            raise ValueError(f"the path {path!r} is used twice")
        seen.add(path)
