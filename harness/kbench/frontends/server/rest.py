"""The REST interface."""

from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Body, Header, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse

from kbench.frontends.server import briefing, mcp_server, tools
from kbench.frontends.server.api import Fault, Health, Job, ProblemInfo, Submission
from kbench.frontends.server.guard import HEALTH
from kbench.frontends.server.queue import Queue
from kbench.frontends.server.reply import Reply
from kbench.frontends.server.scope import Scope

Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the job to end.")]
Key = Annotated[
    str | None, Header(max_length=200, description="A repeat with this key gets the same job.")
]
_QUEUED: dict[int | str, dict[str, Any]] = {
    429: {"model": Fault, "description": "The queue is full. Retry-After says when to try again."}
}


def routes(scope: Scope, queue: Queue) -> APIRouter:
    router = APIRouter(responses={"4XX": {"model": Fault}, "5XX": {"model": Fault}})

    @router.get(HEALTH)
    async def health() -> Health:
        """The state of the queue. Needs no token."""
        return queue.health()

    @router.post("/v1/jobs", responses=_QUEUED | {202: {"model": Job, "description": "Open."}})
    async def submit(
        submission: Submission, response: Response, wait: Wait = 0, idempotency_key: Key = None
    ) -> Job:
        """Submit a solution. 200 if the job ended within `wait`; else 202, and poll it."""

        def accept() -> str:
            known = scope.bound or submission.problem is not None
            problem = scope.problem(submission.problem) if known else None
            choices = submission.model_dump(exclude={"kernel_code", "problem"}, exclude_none=True)
            request = scope.request(submission.kernel_code, problem, **choices)
            return queue.submit(request, idempotency_key)

        job = await get_job(await to_thread.run_sync(accept), wait)
        response.status_code = 202 if job.open else 200
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return job

    @router.get("/v1/jobs/{id}")
    async def get_job(id: str, wait: Wait = 0) -> Job:
        """A job, with its verdict if it is done."""
        job = await queue.wait(id, wait)
        if job is None:
            raise HTTPException(404, f"There is no job {id[:100]!r}.")
        return job

    @router.delete("/v1/jobs/{id}")
    async def cancel_job(id: str) -> Job:
        """Cancel a job. One that has ended stays as it is."""
        await to_thread.run_sync(queue.cancel, id)
        return await get_job(id)

    @router.get("/v1/problems")
    def list_problems() -> list[ProblemInfo]:
        """The problems that can be named."""
        return [ProblemInfo(name=n, summary=summary) for n, summary in scope.summaries().items()]

    @router.get("/v1/problems/{name:path}", response_class=PlainTextResponse)
    def get_problem(name: str) -> str:
        """A problem as a prompt: the task, the card, the shapes, the precision, the reference."""
        return briefing.describe(scope.problem(name), scope.options)

    @router.get("/v1/tools")
    def list_tools(form: tools.Form = "openai") -> list[dict[str, Any]]:
        """The tools' schemas."""
        return tools.schemas(form, bound=scope.bound is not None)

    @router.post("/v1/tools/{name}", responses=_QUEUED)
    async def call_tool(name: str, arguments: Annotated[dict[str, Any], Body()]) -> Reply:
        """Call a tool with a model's arguments, and wait for the reply to give it."""
        return await mcp_server.call(scope, queue.judge, name, arguments)

    return router
