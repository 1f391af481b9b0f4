"""The loop's handling of endpoints, budgets and interruptions. Here the judge is scripted too."""

import itertools
import json
import re
import time

import judging
import pytest
from agent.scripted import call, endpoint, refuses, says, submits
from kbench import Options, client
from kbench.errors import HarnessError, UsageError
from kbench.frontends.agent import conversation
from kbench.frontends.agent.endpoint import Endpoint, EndpointError
from kbench.frontends.agent.folder import Folder
from kbench.frontends.agent.loop import Agent, Budget
from kbench.frontends.executor import Executor
from kbench.storage import store
from service.serving import verdict


def code(speedup):
    return f"class ModelNew: speedup = {speedup}\n"


@pytest.fixture(autouse=True)
def judge(monkeypatch):
    ids = itertools.count()

    def evaluate(request, **_):
        found, mode = re.search(r"speedup = (\d+)", request.source), request.options.mode
        if found and mode == "full":
            return verdict(id=f"v{next(ids)}", speedup=int(found[1]), ranked=True)
        return verdict("correct" if found else "invalid", id=f"v{next(ids)}", mode=mode)

    monkeypatch.setattr(client, "evaluate", evaluate)


@pytest.fixture
def solve(tmp_path):
    def solve(*script, name="m", **budget):
        with endpoint(*script) as model:
            solve.requests = model.requests
            agent = Agent(
                Endpoint(model.url, name),
                tmp_path,
                Budget(**budget),
                Executor(Options(device="cpu")),
            )
            return agent.solve(judging.problem())

    return solve


def test_it_resumes_and_keeps_the_best(solve, tmp_path):
    assert solve(submits(code(2)), submits(code(5)), turns=2).stop == "turns"
    assert (len(solve(turns=2).turns), solve.requests) == (2, [])
    ended = solve(submits(code(3)), turns=3)
    assert len(solve.requests[0]["messages"]) == 6
    assert [turn.speedup for turn in ended.turns] == [2, 5, 3]
    assert [store.load(run).speedup for run in store.find(tmp_path)] == [5]
    with pytest.raises(UsageError, match="another `model`"):
        solve(name="other")


@pytest.mark.parametrize("failing", [(client, "evaluate"), (Folder, "_settle")])
def test_an_interruption_loses_neither_the_reply_nor_the_run(solve, tmp_path, monkeypatch, failing):
    def fail(*_, **__):
        raise HarnessError("killed")

    def step():
        patch.setattr(*failing, fail)
        return submits(code(4))

    with monkeypatch.context() as patch, pytest.raises(HarnessError):
        solve(submits(code(2)), step, turns=2)
    ended = solve(turns=2)
    assert ([turn.speedup for turn in ended.turns], solve.requests) == ([2, 4], [])
    assert [run.name for run in store.find(tmp_path)] == [ended.kept.id]


def test_the_token_budget_caps_replies_and_stops(solve):
    assert solve(*[submits(code(1))] * 3, tokens=200).stop == "tokens"
    assert [request["max_tokens"] for request in solve.requests] == [200, 80]


def test_the_time_budget_ends_a_silent_endpoint(solve):
    ended = solve(lambda: time.sleep(3) or says("Late."), seconds=0.3)
    assert (ended.stop, ended.turns) == ("time", [])


def test_the_target_stops(solve):
    ended = solve(*(submits(code(n)) for n in (1, 2, 3)), target=2)
    assert (ended.stop, len(ended.turns)) == ("target", 2)


def test_malformed_and_cut_off_replies_are_answered(solve):
    ended = solve(
        says(None, call("{'kernel_code': 1}"), call("[]"), call("{}", "run")),
        says(None, call('{"kernel_code": "class Mo'), finish="length"),
        says(f"```python\n{code(9)}", finish="length"),
        says("Let me think."),
        says(None, call(f'{{"kernel_code": "{code(2)}"}}')),  # With a raw newline.
        says("That is all:\n```\nx\n```"),
    )
    told = [c.reply for turn in ended.turns[:2] for c in turn.calls]
    causes = ("not JSON", "JSON object", "no tool 'run'", "cut off")
    assert all(cause in reply for cause, reply in zip(causes, told, strict=True))
    assert [t.notice for t in ended.turns[2:4]] == [conversation.CUT_OFF, conversation.NO_CODE]
    assert (ended.kept.speedup, ended.stop) == (2, "done")
    echoed = [c for m in solve.requests[-1]["messages"] for c in m.get("tool_calls", [])]
    assert [type(json.loads(c["function"]["arguments"])) for c in echoed] == [dict] * 5


def test_an_endpoint_without_tools_or_max_tokens_gets_code_blocks(solve):
    ended = solve(
        refuses(400, "'max_tokens' is not supported. Use 'max_completion_tokens'."),
        refuses(400, "This model does not support tools."),
        says(f"```python\n{code(2)}```"),
        says("Done."),
    )
    assert (ended.tools, ended.kept.speedup) == (False, 2)
    assert set(solve.requests[-1]) == {"model", "messages", "max_completion_tokens"}
    last = solve.requests[-1]["messages"][-1]
    assert last["role"] == "user" and last["content"].startswith("passed")


def test_early_turns_are_dropped_when_the_context_is_full(solve):
    full = refuses(400, "This model's maximum context length is 9 tokens.")
    ended = solve(submits(code(1)), submits(code(2)), full, submits(code(3)), full, full)
    assert [len(request["messages"]) for request in solve.requests] == [2, 4, 6, 4, 6, 4]
    assert (ended.stop, ended.kept.speedup) == ("context", 3)


def test_a_solution_that_was_only_checked_is_submitted_at_the_end(solve):
    ended = solve(submits(code(2), "check_kernel"), turns=1)
    assert (ended.turns[0].status, ended.kept.status) == ("correct", "passed")


@pytest.mark.parametrize(
    ("step", "tries"),
    [(refuses(503, "Away."), 8), (refuses(429, "insufficient_quota"), 1), (refuses(404, "No."), 1)],
)
def test_an_endpoints_fault_is_no_verdict(solve, tmp_path, step, tries):
    with pytest.raises(EndpointError, match=str(step[0])):
        solve(*[step] * 9)
    assert (len(solve.requests), store.find(tmp_path)) == (tries, [])


def test_two_agents_cannot_share_a_problem(solve, tmp_path):
    with Folder(tmp_path, "test").held(), pytest.raises(UsageError, match="Another agent"):
        solve()
