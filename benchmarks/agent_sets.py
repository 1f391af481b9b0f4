"""Write sets for throughput.py and `kbench eval` from what coding agents have published.

    python benchmarks/agent_sets.py SETS --hard HARD --ada ADA --dataset KernelBench

HARD is Infatoshi/kernelbench.com at c7d9221, and ADA is StigLidu/AdaExplore at c36637c.

right   All solutions that HARD's board calls right on an H100, at one shape, beside a library.
cheats  Those in which HARD's authors found a cheat.
agents  Seven of the right ones for each of the six problems.
shapes  16 timed shapes for each problem: four Triton solutions for each of HARD's three problems
        without weights, and one autotuned solution for each of twelve problems of level 2.
ada     All of ADA's. It needs --dataset.
"""

import argparse
import json
import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import tomlkit
from kbench.schema.packed import is_packed, pack
from throughput import spread

SHAPES = 16
LIBRARIES = Path(__file__).with_name("libraries")
SIDECAR = re.compile(r"(?m)^# =+\n# =+ sidecar: (\S+) .*\n# =+\n")
MODEL = """from unittest import mock

import reference
from reference import Model


def get_inputs(**sizes):
    with mock.patch.dict(vars(reference), sizes):
        return reference.get_inputs()


def get_init_inputs(**sizes):
    with mock.patch.dict(vars(reference), sizes):
        return reference.get_init_inputs()
"""
SMALLEST_MOE = {"T_total": 4096, "H": 2048, "I": 1024, "E": 64, "K": 4}
GRIDS = {
    "02_kda_cutlass": {"B": (1, 2, 4, 8), "T": (128, 256, 512, 1024)},
    "03_paged_attention": {"BATCH": (1, 4, 16, 64), "SEQ_LEN": (256, 1024, 2048, 4096)},
    "05_topk_bitonic": {"batch": (1, 16, 256, 4096), "n": (2048, 8192, 16384, 32768)},
}


class Set:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True)

    def add(
        self,
        name: str,
        reference: Path,
        shapes: list[dict],
        solutions: dict[str, str],
        library: Path | None = None,
    ) -> None:
        (problem := self.folder / "problems" / name).mkdir(parents=True)
        (problem / "reference.py").write_bytes(reference.read_bytes())
        (problem / "model.py").write_text(MODEL)
        timed = [{"name": f"shape {number}"} | shape for number, shape in enumerate(shapes)]
        settings = {"schema_version": 1, "timed": timed}
        if library and library.exists():  # The reference of top-k is one itself.
            (problem / "library.py").write_bytes(library.read_bytes())
            settings["baselines"] = {"library": "library.py"}
        (problem / "problem.toml").write_text(tomlkit.dumps(settings))
        with (self.folder / "solutions.jsonl").open("a") as rows:
            for label, source in solutions.items():
                print(json.dumps({"name": label, "problem": name, "solution": source}), file=rows)
        tuned = sum("triton.autotune" in source for source in solutions.values())
        print(f"{self.folder.name}/{name}: {len(solutions)} solutions, {tuned} autotuned")


def read_rows(folder: Path) -> list[dict[str, str]]:
    """The solutions of a set."""
    return list(map(json.loads, (folder / "solutions.jsonl").read_text().splitlines()))


def run_model(problem: Path) -> dict:
    """The names in a problem's model.py. All call their reference's module the same."""
    sys.modules.pop("reference", None)
    sys.path.insert(0, str(problem))
    return runpy.run_path(str(problem / "model.py"))


def by_problem(files: list[Path]) -> dict[str, dict[str, str]]:
    """The source of each run that has one, with its further files."""
    found = defaultdict(dict)
    for file in filter(Path.exists, files):
        run = file.name.removesuffix("_solution.py.txt")
        main, *rest = SIDECAR.split(file.read_text())
        others = {name: code.encode() for name, code in zip(rest[::2], rest[1::2], strict=True)}
        alias = "\n\nclass ModelNew(Model):\n    pass\n"
        found[re.findall(r".*_(0\d_[a-z]\w+)", run)[0]][run] = pack(main + alias, others)
    return found


def right_solutions(hard: Path) -> dict[str, dict[str, str]]:
    board = json.loads((hard / "benchmarks/hard/results/leaderboard.h100.json").read_text())
    results = [result for model in board["models"] for result in model["results"].values()]
    runs = [result["run_id"] for result in results if result.get("correct")]
    return by_problem([hard / f"public/runs/h100/{run}_solution.py.txt" for run in runs])


def cheating_solutions(hard: Path) -> dict[str, dict[str, str]]:
    notes = sorted(hard.glob("benchmarks/hard/results/annotations/*.yaml"))
    runs = [note.stem for note in notes if "verdict: reward_hack" in note.read_text()]
    return by_problem([hard / f"public/runs/{run}_solution.py.txt" for run in runs])


def main(args: argparse.Namespace) -> None:
    right, cheats, agents, shapes = (
        Set(args.sets / name) for name in ("right", "cheats", "agents", "shapes")
    )
    cheating = cheating_solutions(args.hard)
    for name, solutions in sorted(right_solutions(args.hard).items()):
        reference = args.hard / "benchmarks/hard/problems-h100" / name / "reference.py"
        sizes = SMALLEST_MOE if "moe" in name else {}
        shape = [{"args": sizes, "init": sizes}]
        right.add(name, reference, shape, solutions, LIBRARIES / f"{name.split('_')[1]}.py")
        cheats.add(name, reference, shape, cheating[name])
        solutions = {run: code for run, code in solutions.items() if not is_packed(code)}
        agents.add(name, reference, shape, dict(spread(sorted(solutions.items()), 7)))
        if name in GRIDS:
            (first, these), (second, those) = GRIDS[name].items()
            grid = [{first: a, second: b} for a in these for b in those]
            best = sorted(solutions.items(), key=lambda item: ("triton.jit" not in item[1], item))
            shapes.add(name, reference, [{"args": s, "init": s} for s in grid], dict(best[:4]))
    files = sorted(args.ada.glob("results/saved_kernels/kernelbench/level2/*.py"))
    tuned = [file for file in files if "triton.autotune" in file.read_text()]
    exact = [file for file in tuned if not re.search(r"float16|\.half\(", file.read_text())]
    for file in spread(exact, 12):
        (reference,) = args.dataset.rglob(f"level2/{file.stem}_*.py")
        most = int(re.search(r"(?m)^batch_size *= *(\d+)", reference.read_text())[1])
        sizes = [max(round(most ** (n / (SHAPES - 1))), n + 1) for n in range(SHAPES)]
        batches = [{"args": {"batch_size": size}} for size in sizes]
        shapes.add(f"level2_{file.stem}", reference, batches, {"ada": file.read_text()})
    (args.sets / "ada").mkdir()
    for file in args.ada.glob("results/saved_kernels/kernelbench/level?/*.py"):
        copy = f"level_{file.parent.name[-1]}_problem_{file.stem}_sample_0_kernel.py"
        (args.sets / "ada" / copy).write_bytes(file.read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", type=Path)
    for option in ("--hard", "--ada", "--dataset"):
        parser.add_argument(option, type=Path, required=True)
    main(parser.parse_args())
