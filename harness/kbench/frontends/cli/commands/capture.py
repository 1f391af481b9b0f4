from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from kbench.frontends.cli import options as shared

ModelArgument = Annotated[
    str, Argument(metavar="MODEL_ID", help="A model of Hugging Face, or its folder.")
]
DtypeOption = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    Option("--dtype", help="auto takes the type of the stored weights."),
]
BatchOption = Annotated[int, Option("--batch", min=1, help="Sequences or images in a call.")]
TokensOption = Annotated[int, Option("--tokens", min=1, help="The length of each sequence.")]
GenerateOption = Annotated[
    int, Option("--generate", min=0, metavar="N", help="Also generate this many tokens.")
]
BackwardOption = Annotated[bool, Option("--backward", help="Run the backward pass too.")]
_CALLS = 3


def register(app: Typer) -> None:
    app.command()(capture)
    app.command()(apply)


def capture(
    model_id: ModelArgument,
    output: Annotated[Path, Option("--output", "-o", help="Where to write.")] = Path("problems"),
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="Capture only these.")
    ] = None,
    batch: BatchOption = 1,
    tokens: TokensOption = 128,
    generate: GenerateOption = 0,
    backward: BackwardOption = False,
    dtype: DtypeOption = "auto",
    device: shared.DeviceOption = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace captured problems.")] = False,
) -> None:
    """Show where a model's time goes, and write problems for its modules."""
    from kbench.frontends.capture import comparison, hub, session

    model = hub.load(model_id, device, dtype)
    runs = hub.workloads(model, batch, tokens, generate, backward=backward).values()
    trials = [comparison.Trial(model, run, backward) for run in runs]
    with session.capture(model, output, classes=classes or (), overwrite=overwrite) as captured:
        for trial in trials * _CALLS:
            trial.once()
    for folder in list(captured.problems.values())[:1]:
        print(f"Start a solution with: kbench new {folder}")
    raise Exit(0 if captured.problems else 1)


def apply(
    model_id: ModelArgument,
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs that passed.")],
    problems: Annotated[
        Path | None, Option(help="The folder of the captured problems, if it has moved.")
    ] = None,
    batch: BatchOption = 1,
    tokens: TokensOption = 128,
    generate: GenerateOption = 0,
    backward: BackwardOption = False,
    dtype: DtypeOption = "auto",
    device: shared.DeviceOption = "auto",
) -> None:
    """Compare a model with and without solutions. They run outside the sandbox."""
    from kbench.frontends.capture import applied, hub

    model, ok = hub.load(model_id, device, dtype), True
    workloads = hub.workloads(model, batch, tokens, generate, backward=backward)
    swapped = applied.apply(model, runs, problems=problems)
    for name, run in workloads.items():
        result = swapped.compare(run, gradients=backward)
        print(f"{name}: {result}")
        ok &= result.ok
    raise Exit(0 if ok else 1)
