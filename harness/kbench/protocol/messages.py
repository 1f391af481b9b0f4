"""The messages between the judge and a worker. Each command's docstring names its reply.

The judge hands tensors over in the worker's arena, by their `Layout`. A worker hands tensors back
where they lie, as a `Leaf` in a window that it has shared. All that a worker sends is a claim.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from kbench.protocol.channel import Message
from kbench.protocol.layout import Home, Layout
from kbench.protocol.seeds import WEIGHT_SEED
from kbench.schema.solution import Solution
from kbench.schema.verdict import CompiledKernel, Dropout

ARENA = 0  # Its number as a window.
MAX_JIT_KERNELS = 50
MAX_COMPILERS = 32  # Side by side, for one solution.
FIRST, LAST, EVENLY = range(3)  # The `number` of a `Vary` that breaks ties.
MAX_VALUES = 600  # Of a trace.
Sketch = Annotated[list[Annotated[float, Field(gt=-1e100, lt=1e100)]], Field(max_length=1000)]
Name = Annotated[str, Field(max_length=500)]
Size = Annotated[int, Field(ge=0, lt=1 << 60)]
Microseconds = Annotated[float, Field(allow_inf_nan=False)]
Rescaling = Literal["mixed signs", "large values", "small values", "a scale per row", "outliers"]
Stretch = Literal[
    "low stretches", "high stretches", "zero stretches", "low runs", "high runs", "zero runs"
]
TrainersUse = Literal[
    "a strided gradient",
    "an expanded gradient",
    "two forward passes",
    "changed weights",
    "running statistics",
]
Widening = Rescaling | Stretch | TrainersUse


class Command(Message):
    """From the judge."""


class Done(Message):
    pass


class Error(Message):
    """An exception, in place of any reply."""

    types: list[Name] = Field(min_length=1, max_length=50)  # With its base classes.
    message: str
    lines: list[int] = Field(default=[], max_length=20)  # Of the solution, outermost first.
    elsewhere: tuple[Name, int] | None = None  # A further file of it, and the line that raised.
    by_user: bool = True  # Else kbench's own code raised it.
    from_build: bool = False  # It is a failed build's, or was raised while that was handled.
    fatal: bool = False  # The device cannot be used any more.


class Tampered(Message):
    """In place of any reply."""

    name: Name  # Of the part of kbench that the solution has replaced.


class Leaf(Message):
    """One output. If it is no tensor on the device, `other` says what it is."""

    name: Name
    type: Name = "Tensor"
    window: int = ARENA
    layout: Layout | None = None
    other: Name = "nothing"
    tracked: bool = False  # By autograd.
    input: int | None = None  # The position of the input whose memory it is,
    within: int | None = None  # or holds it.
    twin: Name | None = None  # Another output in whose memory it starts.
    weight: Name | None = None  # Likewise a weight of the model.


# What a worker may send before its reply.


class Window(Message):
    """Memory for the judge to map, with one descriptor for each block."""

    number: int = Field(gt=ARENA)
    size: int = Field(gt=0, lt=1 << 40)
    blocks: list[Annotated[int, Field(gt=0, lt=1 << 40)]]


class WantBuild(Message):
    spec: Any = None


class Library(Message):
    """The judge's answer to `WantBuild`. Without either field, it was built but cannot load."""

    path: Path | None = None
    failure: str | None = None


class Tuning(Message):
    """Until `Resumed`, the budget for tuning is charged."""

    what: Name


class WantCard(Message):
    """From `Granted` until `Resumed`, the others are stopped."""


class Granted(Message):
    quiet: bool


class Resumed(Message):
    pass


class Compiled(Message):
    """How far a rehearsal is."""

    done: int = Field(ge=0, lt=100_000)
    total: Size


# For both workers.


class Start(Command):
    """Open the device. `Done`."""

    device: Literal["cpu", "cuda"]
    card: str


class LoadProblem(Command):
    """`ProblemLoaded`."""

    source: str
    precision: str
    mistakes: str = ""
    files: dict[str, str] = {}  # To be written into the working folder.
    links: dict[str, Path] = {}  # To be made there.
    environment: dict[str, str] = {}
    try_inits: list[dict[str, Any]] = []  # Construct the reference so, to see that it can be.
    watch: bool = False  # Say which links are opened. The worker is slower ever after.
    note_globals: bool = False  # For `CheckGlobals`. In a new fork this costs some 10 ms.


class ProblemLoaded(Message):
    opened: list[str] = []  # Of the links, those that Python code has opened.


class WeightInfo(Message):
    name: str
    stock: tuple[float, ...]  # A sample of its values before any perturbation.
    perturbed: bool = False
    parameter: bool = False
    table: bool = False  # Any constructor can work it out, so it only fills a placeholder.
    statistic: bool = False  # Training updates it in the forward pass.


class Construct(Command):
    """Make the model anew, with these weights. `Constructed`."""

    init: dict[str, Any] = {}
    weights: list[WeightInfo] = []
    values: list[Layout] = []
    training: bool = True
    dropout: Dropout = "off"
    attributes: list[str] = []  # The reference's tensors that are neither parameters nor buffers.


class Constructed(Message):
    missing: list[str] = []  # Weights that it has no place for.


class LoadKernels(Command):
    """kbench's own. `Done`."""

    binary: str  # In Base64.


class Attach(Command):
    """A descriptor of the new arena comes with it. `Done`."""

    size: int


class KeepInputs(Command):
    """The arena will be reused: copy what the model still holds of it. `Done`."""


class Release(Command):
    """Give back all memory that the model itself does not hold. `Done`."""


class Arguments(Message):
    template: str  # From `Drawn`.
    tensors: list[Layout]
    # Where the gradients of the outputs will lie, each under its output's name and position.
    output_gradients: list[tuple[str, int, Layout]] = []
    seed: int = WEIGHT_SEED  # Of the random numbers that the call itself draws.


class Arm(Command):
    """Get ready for a call. The arena does not hold its inputs yet. `Done`."""

    arguments: Arguments
    warm_up: Arguments | None = None  # Those of the last call, to be repeated first,
    repeats: int = 1  # so many times in a row.
    timed: bool = False  # Else free memory is poisoned, and the call's memory is measured.
    guarded: bool = False  # Put guard bands behind the tensors that the call allocates.
    differentiate: bool = False
    watch: bool = False  # Whether the call changes state or draws random numbers.
    count_flops: bool = False
    gradients: list[str] | None = None  # Those that are wanted. None: all that there are.
    forget: bool = False  # The judge has unmapped every window.
    place: int = 0  # The number of the inputs' place in the arena.
    lead: tuple[int, int] | None = None  # Bytes to flush and cycles to pause before a stopwatch.


class Go(Command):
    """Run one pass: under the stopwatch, or bare with `flag` raised once it is done. `Returned`."""

    backward: bool = False
    flag: int | None = None
    last: bool = True


class Overrun(Message):
    shape: list[int] = Field(max_length=64)
    elements: Size


class Returned(Message):
    outputs: list[Leaf]
    stopwatch_us: Microseconds | None = None
    host_us: Microseconds | None = None  # None if the call has waited for the card, or has none.
    loop_us: Microseconds | None = None  # What each of several repeats took on the host.
    copied: bool = False  # An output lay in memory that cannot be shared.
    peak_bytes: Size | None = None
    added_bytes: Size | None = None  # How much more is allocated than before the call.
    overrun: Overrun | None = None
    overwritten: list[str] = []  # Outputs that the backward pass has changed.
    changed_state: bool = False
    drew: bool = False
    flops: Size = 0


class Profile(Command):
    """Trace the call that is armed. `Profiled`."""

    repeatable: bool


class Launch(Message):
    name: str
    symbol: str = ""  # As the compiler named it.
    time_us: float = Field(ge=0, lt=1e12)
    origin: Literal["solution", "library", "unknown"] = "unknown"
    backward: bool = False
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None


class Profiled(Message):
    launches: list[Launch] | None = None  # None without a profiler.


class Follow(Command):
    """Make a call, and see where the work that torch did not do goes. `Followed`."""

    arm: Arm


class Followed(Message):
    reaches_a_result: bool
    numbers: Name = ""  # A hash of the plain numbers that torch's operators were given.


class Trace(Command):
    """Run the forward pass, and tell what values it goes through. `Traced`."""

    arguments: Arguments
    output: int = 0  # The position of the one that matters.


class Value(Message):
    """A tensor on the way from the inputs to the outputs."""

    name: Name
    elements: Size
    sketch: Sketch
    modules: list[Name] = []  # Whose output it is.
    # Of a solution's:
    line: int | None = Field(default=None, gt=0, lt=1 << 30)
    given: Sketch = []  # Its module's first input.
    # Of the reference's:
    parents: list[int] = []
    computes: bool = True  # Else it is a view or a copy, or the output does not need it.
    sample: list[float] = []  # Of the last few that have the size of the output.
    terms: Size = 0  # How many are summed for each element.


class Traced(Message):
    values: list[Value] = Field(max_length=MAX_VALUES)
    outputs: dict[str, Sketch]  # By their names in this model.


# For the solution's worker.


class LoadSolution(Command):
    """The descriptor of its archive of compiled kernels comes with it. `Loaded`."""

    solution: Solution
    search_s: int = 0  # For one search of a tuner. With 0 it may not send `Tuning` or `WantCard`.


class Loaded(Message):
    found: bool
    defines_backward: bool = False
    triton_variants: Size = 0
    replaces_synchronize: bool = False  # `torch.cuda`'s.


class Form(Message):
    """A shape's call without any values of tensors."""

    init: dict[str, Any]
    arguments: Arguments
    training: bool


class Rehearse(Command):
    """In place of `LoadSolution`, and with the same descriptor. `Done`."""

    solution: Solution
    forms: list[Form]
    backward: bool
    card: dict[str, Any]  # Its properties.
    processes: int


class ReadJitCache(Command):
    """A rehearsal has added to the archive. `Done`."""


class SaveJitCache(Command):
    """Add to the archive what is new. `Done`."""


class ListJitKernels(Command):
    """`JitKernels`."""


class JitKernels(Message):
    kernels: list[CompiledKernel] = Field(max_length=MAX_JIT_KERNELS)


class Isolate(Command):
    """Get ready for a sanitizer, before the solution is loaded. `Done`."""


class Probe(Command):
    """An untimed call for a tool, on copies of the inputs that lie in the arena. `Probed`."""

    arm: Arm
    tune: bool = False  # Else Triton's autotuner launches each configuration only once.
    profiled: bool = False
    alarm_s: float = 0  # The worker ends itself after this long, so that its tool can still report.
    poison: int | None = None  # The byte that fills the tensors which it allocates empty.


class Probed(Message):
    digest: list[float] = []  # With `poison`: a few sizes of each result.


# For the reference's worker.


class Describe(Command):
    """Construct the reference for the first time. `Described`."""

    init: dict[str, Any] = {}
    perturb_seed: int | None = None
    arguments: dict[str, Any] = {}  # Of `get_inputs`, for a call that shows what a weight is for.
    backward: bool = False


class Described(Message):
    weights: list[WeightInfo]
    values: list[Leaf]
    training: bool
    attributes: list[str]
    convolves: bool
    tf32_weights: list[str]  # Those that cuDNN may round.
    has_dropout: bool  # Among its modules.
    has_statistics: bool  # So training mode means more than dropout.
    has_checker: bool


class Draw(Command):
    """`Drawn`."""

    arguments: dict[str, Any]
    seed: int
    changes: list[tuple[Widening, tuple[int, ...]]] = []  # With the inputs that each may reach.


class Drawn(Message):
    template: str  # The pickled arguments but for their tensors. The judge never opens it.
    tensors: list[Leaf]
    homes: list[Home] = []
    widenable: list[int] = []
    stretched: bool = False  # A `Stretch` has found a draw to change.
    fixed: bool = False  # `get_inputs` gives the same values each time, so they were varied.
    has_range: bool = False  # A uniform draw goes into one of `widenable`.


class CheckGlobals(Command):
    """`Globals`."""


class Globals(Message):
    changed: bool  # Since the problem was loaded.


class Vary(Command):
    """Answer later calls with a variant of the reference. `Done`."""

    kind: Literal[
        "plain",
        "null",  # A model that takes no time.
        "compile",
        "tf32",
        "float64",
        "float32",  # Without TF32.
        "nudged",
        "nudged_wide",  # Only tensors of 32 bits or more.
        "nudged_by_norm",  # Likewise, and small elements as far as typical ones.
        "nudged_whole",  # Zeros and whole numbers too.
        "rounded",  # The operands of product `number`, or with 0 of all, lose `size` bits.
        "rounded_results",  # Likewise its result.
        "dropout",  # With all of it on.
        "edges",
        "ties",
        "other_weight",
        "mistake",
    ]
    size: float = 0
    number: int = 0
    names: list[str] = []
    tensors: list[Layout] = []


class FindMistakes(Command):
    """Those that may give an output. `Mistakes`. `Vary` then makes one by its number.

    With a sketch of the output, it follows a `Trace` of the same arguments, and tries them.
    """

    arguments: Arguments
    output: int = 0  # Its position.
    sketch: Sketch = []
    within: float = 0  # The distance from the sketch.
    first_step: int = 0  # Those before it are known to be right.


class Mistakes(Message):
    found: list[tuple[int, str, str]]  # A number, a finding and a hint.


class CheckOutputs(Command):
    """Ask the problem's own checker. `Checked`."""

    arguments: Arguments
    expected: list[Layout]
    actual: list[Layout]


class Checked(Message):
    complaint: str | None = None
    fatal: bool = False  # As in `Error`: an index that a solution returned may be out of range.
