import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from kbench.devices import cards

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# Two processes of tests and their workers already fill two cores. Threads would wait on each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The daemon that the tests start should not linger long after them.
os.environ.setdefault("KBENCH_IDLE", "60")
os.environ.pop("KBENCH_SERVER", None)  # The tests judge here, whatever the shell names.


@pytest.fixture
def outside():
    """Open to every user, so that only the sandbox stands in the way."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not cards.gpus():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))
