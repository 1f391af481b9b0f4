"""A solution as the code that runs, once it has been taken out of what was submitted."""

from pydantic import BaseModel, ConfigDict

MAIN_FILE = "kbench_solution.py"


class Solution(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    files: dict[str, str]
    """Texts by their relative paths."""
    main: str = MAIN_FILE
    """The file that is imported."""
    entry: str = "ModelNew"
    """The class that it defines."""

    @property
    def text(self) -> str:
        return "\n".join(self.files.values())
