"""Run the commands of one job of a workflow, as GitHub would: `python workflow.py FILE JOB`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml


def run(file, job, **variables):
    """The first exit code that is not 0, and the job's summary."""
    workflow, code = yaml.safe_load(Path(file).read_text()), 0
    with tempfile.TemporaryDirectory() as temp:
        (summary := Path(temp, "summary")).touch()
        env = os.environ | workflow.get("env", {}) | variables
        env |= {"RUNNER_TEMP": temp, "GITHUB_STEP_SUMMARY": str(summary)}
        for step in workflow["jobs"][job]["steps"]:
            if "run" in step and (not code or "!cancelled()" in step.get("if", "")):
                result = subprocess.call(["bash", "-e", "-c", step["run"]], env=env)
                code = code or result
        return code, summary.read_text()


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:])[0])
