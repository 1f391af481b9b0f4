import json
import signal
import subprocess

import pytest
from judging import eventually, problem
from kbench import training
from kbench.storage import store
from service import serving
from service.serving import HANGS, RIGHT, WRONG

TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = serving.workplace(tmp_path_factory.mktemp("server"))
    with serving.server(folder, "--queue", "2", "--workers", "1", KBENCH_TOKEN=TOKEN) as http:
        http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield http


def post(http, code, wait=0, headers=None, **fields):
    body = {"kernel_code": code, "problem": "relu", "mode": "check"} | fields
    return http.post("/v1/jobs", params={"wait": wait}, json=body, headers=headers)


def test_submit_and_wait_or_poll(http):
    waited, polled = post(http, RIGHT, wait=200), post(http, WRONG)
    assert (waited.status_code, polled.status_code) == (200, 202)
    assert (waited.json()["verdict"]["status"], waited.json()["verdict"]["seed"]) == ("correct", "")
    job = http.get(polled.headers["Location"], params={"wait": 200}).json()
    assert (job["state"], job["verdict"]["status"]) == ("done", "incorrect")
    assert http.delete(polled.headers["Location"]).json() == job


def test_a_full_queue_turns_away_and_cancelling_makes_room(http):
    key = {"Idempotency-Key": "one"}
    running, queued = post(http, HANGS).json(), post(http, HANGS, headers=key).json()
    refused = post(http, RIGHT)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
    assert post(http, HANGS, headers=key).json()["id"] == queued["id"]
    assert "another submission" in post(http, RIGHT, headers=key).json()["message"]
    assert eventually(lambda: http.get(f"/v1/jobs/{running['id']}").json()["stage"] == "check", 90)
    for job in (queued, running):
        assert http.delete(f"/v1/jobs/{job['id']}").json()["state"] == "cancelled"
    assert post(http, RIGHT, wait=60).json()["verdict"]["status"] == "correct"


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"problem": "problems/relu.py"}, "There is no problem"),
        ({"problem": None, "kernel_code": "# problem: problems/relu.py"}, "There is no problem"),
        ({"problem": {"name": "p", "source": ""}}, "body.problem"),
        ({"problem_source": "x = 1"}, "--accept-problems"),
        ({"seed": "1"}, "body.seed"),
        ({"sandbox": False}, "body.sandbox"),
        ({"timeout": 121}, "at most 120"),
        ({"device": "cuda"}, "Only the device cpu"),
    ],
)
def test_what_a_caller_may_not_choose(http, fields, says):
    response = post(http, RIGHT, **fields)
    assert response.status_code == 400
    assert says in response.json()["message"]


def test_bad_bodies_and_unknown_jobs(http):
    as_json = {"Content-Type": "application/json"}
    for path in ("/v1/jobs", "/mcp"):
        assert http.post(path, content=b" " * (5 << 20), headers=as_json).status_code == 413
    chunks = (b" " * (1 << 20) for _ in range(5))
    assert http.post("/v1/jobs", content=chunks, headers=as_json).status_code == 413
    for body in (b"{", b"\xff", b"[" * 9999, b'{"kernel_code": "", "\\ud800": 1}'):
        response = http.post("/v1/jobs", content=body, headers=as_json)
        assert (response.status_code, response.json()["error"]) == (400, "UsageError")
    assert "Content-Type" in http.post("/v1/jobs", data={"a": "b"}).json()["message"]
    assert http.get("/v1/jobs/none").status_code == http.delete("/v1/jobs/none").status_code == 404


@pytest.mark.parametrize("path", ["/v1/jobs", "/mcp"])
@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Authorization", "Bearer no", 401),
        ("Host", "a.test", 421),
        ("Origin", "http://a.test", 403),
    ],
)
def test_the_guard_covers_rest_and_mcp(http, path, header, value, status):
    assert http.post(path, json={}, headers={header: value}).status_code == status


def test_tools_problems_health_and_openapi(http):
    answer = http.post("/v1/tools/check_kernel", json={"kernel_code": WRONG, "problem": "relu"})
    assert answer.json()["text"].startswith("incorrect: ")
    assert "input_schema" in http.get("/v1/tools?form=anthropic").json()[0]
    assert "relu" in [problem["name"] for problem in http.get("/v1/problems").json()]
    assert "x.relu()" in http.get("/v1/problems/relu").text
    assert http.get("/health", headers={"Authorization": ""}).json()["capacity"] == 2
    assert "Verdict" in http.get("/openapi.json").json()["components"]["schemas"]


def test_submit_to_a_server_that_alone_has_the_problem(http, tmp_path):
    (tmp_path / "mine.py").write_text(f"# problem: relu\n{WRONG}")
    words = ("submit", "mine.py", "--check-only", "--json", "--server", http.url)
    done = serving.kbench(tmp_path, *words, KBENCH_TOKEN=TOKEN)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "incorrect")
    assert [store.load(run).solution.name for run in store.find(tmp_path / "runs")] == ["mine"]
    for more, says in (((), "token"), (("--seed", "1"), "--seed"), (("--server", "x"), "URL")):
        refused = serving.kbench(tmp_path, *words, *more)
        assert refused.returncode == 2 and says in refused.stderr


def test_a_batch_is_judged_through_a_queue_shorter_than_itself(http, tmp_path):
    rows = [{"problem": "relu", "solution": code} for code in (RIGHT, WRONG, "(", RIGHT)]
    (serving.workplace(tmp_path) / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ("eval", "rows.jsonl", "--check-only", "--json", "-j", 4, "--server", http.url)
    done = serving.kbench(tmp_path, *words, KBENCH_TOKEN=TOKEN)
    assert json.loads(done.stdout)["statuses"] == {"correct": 2, "incorrect": 1, "invalid": 1}
    (tmp_path / "problems/relu.py").write_text(problem("return x").source)
    assert "another version" in serving.kbench(tmp_path, *words, KBENCH_TOKEN=TOKEN).stderr


def test_a_trainer_uses_a_server(http, monkeypatch):
    monkeypatch.setenv("KBENCH_TOKEN", TOKEN)
    options = {"mode": "check"}
    assert training.compute_score("d", RIGHT, "relu", server=http.url, options=options) == 0.1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_accepted_jobs_and_a_waiting_client_survive_the_server(tmp_path, ending):
    (serving.workplace(tmp_path) / "mine.py").write_text(RIGHT)
    with serving.server(tmp_path, "--workers", "1") as http:
        ended = post(http, WRONG, wait=200).json()
        blocker, waiting = post(http, HANGS).json(), post(http, RIGHT).json()
        words = f"submit mine.py -p relu --check-only --server {http.url}".split()
        # It stores its run in the server's own folder.
        laptop = subprocess.Popen([*serving.KBENCH, *words], cwd=tmp_path)
        assert eventually(lambda: http.get("/health").json()["queued"] == 2, 60)
        http.process.send_signal(ending)
        http.process.wait(30)
    with serving.server(tmp_path, "--workers", "1", port=http.base_url.port) as http:
        assert http.get(f"/v1/jobs/{ended['id']}").json() == ended
        assert http.delete(f"/v1/jobs/{blocker['id']}").json()["state"] == "cancelled"
        assert http.get(f"/v1/jobs/{waiting['id']}?wait=200").json()["state"] == "done"
        assert laptop.wait(200) == 0
        assert eventually(lambda: http.get("/health").json()["running"] == 0)
    statuses = sorted(store.load(run).status for run in store.find(tmp_path / "runs"))
    assert statuses == ["correct", "correct", "incorrect"]
