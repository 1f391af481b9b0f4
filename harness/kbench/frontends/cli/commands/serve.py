import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from kbench.frontends.cli import options as shared

if TYPE_CHECKING:
    from kbench.schema.options import Options

BoundOption = Annotated[
    str | None, Option("--problem", "-p", metavar="NAME|PATH", help="Serve this problem alone.")
]
AnswerOption = Annotated[
    float | None,
    Option(min=0.1, metavar="S", help="Answer a longer MCP call with a ticket for get_verdict."),
]


def register(app: Typer) -> None:
    for command in (mcp, serve, tools):
        app.command()(command)
    app.command(hidden=True)(attach)


@shared.judges(*shared.USUAL)
def mcp(
    problem: BoundOption = None,
    *,
    options: "Options",
    server: shared.ServerOption = None,
    dataset: shared.DatasetOption = None,
    runs: shared.RunsOption = Path("runs"),
    answer_within: AnswerOption = None,
    print_config: Annotated[
        bool, Option("--print-config", help="Print a client's configuration for these options.")
    ] = False,
) -> None:
    """Serve submit_kernel and the other tools to an MCP client, over stdio."""
    from kbench.frontends.server import mcp_config, mcp_server
    from kbench.frontends.server.scope import Scope

    with shared.executor(server, options) as executor:
        scope = Scope.of(problem, executor)
        if not print_config:
            return mcp_server.serve_stdio(
                scope, runs, answer_within, lambda fault: print(f"kbench: {fault}", file=sys.stderr)
            )
    words = mcp_config.flags(problem, scope.options, server)
    print(json.dumps(mcp_config.entry(words, runs, answer_within), indent=2))


@shared.judges(*shared.USUAL)
def serve(
    problem: BoundOption = None,
    host: Annotated[str, Option(help="Any but a loopback address needs KBENCH_TOKEN.")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A further DNS name of this server.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Jobs in work at once. By default, 32 for each GPU.")
    ] = None,
    queue: Annotated[int, Option(min=1, help="The most jobs that are queued or running.")] = 256,
    accept_problems: Annotated[
        bool, Option("--accept-problems", help="Let a submission bring its own problem.")
    ] = False,
    share_model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A model in the hub's cache that such problems may read."),
    ] = None,
    answer_within: AnswerOption = None,
    *,
    options: "Options",
    dataset: shared.DatasetOption = None,
    runs: shared.RunsOption = Path("runs"),
) -> None:
    """Serve the judge over HTTP, as REST and as MCP."""
    from kbench.client.hub import SHARED_MODELS
    from kbench.frontends.server import http_server
    from kbench.frontends.server.api import Health
    from kbench.frontends.server.guard import Access
    from kbench.frontends.server.scope import Scope
    from kbench.frontends.server.uploads import Uploads

    if share_model:
        os.environ[SHARED_MODELS] = ",".join(share_model)
    # Taken out of the environment, whose KBENCH_ variables are passed to problems.
    access = Access(host, os.environ.pop("KBENCH_TOKEN", "") or None, tuple(allow_host or ()))
    here = shared.executor(None, options)
    scope = Scope.of(problem, here, Uploads(runs) if accept_problems else None)

    def announce(url: str, health: Health) -> None:
        where = f"judging {health.workers} at once on {health.device}"
        print(f"Serving on {url} (MCP at /mcp, OpenAPI at /openapi.json), {where}", flush=True)

    http_server.serve(
        scope,
        access,
        port=port,
        runs=runs,
        workers=workers,
        capacity=queue,
        answer_within=answer_within,
        announce=announce,
    )


def tools(
    form: Annotated[Literal["openai", "anthropic", "mcp"], Option("--form")] = "openai",
    problem: BoundOption = None,
    server: shared.ServerOption = None,
    dataset: shared.DatasetOption = None,
) -> None:
    """Print the tools' schemas as JSON."""
    from kbench.frontends.server.scope import Scope
    from kbench.frontends.server.tools import schemas

    with shared.executor(server) as executor:
        bound = Scope.of(problem, executor).bound is not None
    print(json.dumps(schemas(form, bound=bound), indent=1))


def attach(name: str) -> None:
    """What `--server ssh://HOST` runs there."""
    from kbench.frontends.server import resident

    resident.attach(name)
