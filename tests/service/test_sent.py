"""A server that accepts problems: batches, the list of jobs, metrics, and rewards."""

import json

import pytest
from judging import problem
from kbench.errors import ProblemError
from kbench.frontends.leaderboard import stored
from kbench.storage import store
from kbench.training import TRLReward, compute_score
from prometheus_client.parser import text_string_to_metric_families
from service import serving
from service.serving import RIGHT, WRONG

RELU, ABS = problem().source, problem("return x.abs()").source
NEEDS_MORE = f"import tilelang\n{RIGHT}"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = serving.workplace(tmp_path_factory.mktemp("server"))
    with serving.server(folder, "--accept-problems", "--queue", "2") as http:
        http.runs = folder / "runs"
        yield http


def body(code, source=RELU, **fields):
    return {"kernel_code": code, "problem_source": source, "mode": "check"} | fields


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_a_batch_is_judged_once_listed_and_counted(http):
    def post(*submissions):
        batch, key = {"submissions": submissions}, {"Idempotency-Key": "batch"}
        return http.post("/v1/batches?wait=200", json=batch, headers=key)

    def listed(**query):
        return [job["id"] for job in http.get("/v1/jobs", params=query).json()]

    batch, before = [body(RIGHT), body(RIGHT, ABS), body(WRONG), body(NEEDS_MORE)], metrics(http)
    jobs = post(*batch).json()
    ids = [job["id"] for job in jobs]
    assert [job["verdict"]["status"] for job in jobs[:3]] == ["correct", "incorrect", "incorrect"]
    assert jobs[3]["fault"]["cause"] == "MissingBackEnd"
    assert post(*batch).json() == jobs
    assert post(*batch[:2]).status_code == post(*batch, batch[0]).status_code == 400

    assert "submissions.1: " in post(body(RIGHT), body(RIGHT, "def (")).json()["message"]
    assert listed(limit=2) + listed(limit=2, before=ids[2]) == ids[::-1]
    assert (listed(state="failed")[0], listed(state="running")) == (ids[3], [])
    assert http.get("/v1/jobs?state=done").json()[0]["status"] == "incorrect"

    grown = {key: value - before.get(key, 0) for key, value in metrics(http).items()}
    assert grown["kbench_verdicts_total", "incorrect"] == 2
    assert grown["kbench_faults_total", "MissingBackEnd"] == 1
    assert grown[("kbench_judge_seconds_count",)] == 4


@pytest.mark.parametrize("source", [{"name": "p", "source": RELU}, "def (", "#" * 300_000])
def test_a_problem_is_python_text_of_bounded_size(http, source):
    assert http.post("/v1/jobs", json=body(RIGHT, source)).status_code == 400


def test_a_sent_problem_never_reaches_a_leaderboard(http):
    own, sent = (
        http.post("/v1/jobs?wait=200", json=body(WRONG, source, problem="relu", mode="full")).json()
        for source in (None, ABS)
    )
    assert (own["verdict"]["status"], sent["verdict"]["status"]) == ("incorrect", "passed")
    assert http.runs / sent["verdict"]["id"] in store.find(http.runs)
    assert [run.folder.name for run in stored.read_all(http.runs)[0]] == [own["verdict"]["id"]]


def test_no_reply_stops_a_trainer_but_a_faulty_problem_does(http):
    asked = {"server": http.url, "options": {"mode": "check", "device": "auto"}}
    replies = [RIGHT, WRONG, NEEDS_MORE, "", "\ud800\0", "\1" * 900_000, "😀" * 2_000_000]
    assert TRLReward(**asked)(completions=replies, problem=[RELU] * 7) == [0.1, 0, 0, 0, 0, 0, 0]
    with pytest.raises(ProblemError):
        compute_score("d", RIGHT, problem("raise ValueError").source, **asked)


def test_eval_sends_the_problems_of_its_rows_and_its_data_set(http, tmp_path):
    (tmp_path / "problems").mkdir()
    (tmp_path / "problems/relu.py").write_text(ABS)  # Not the server's problem of this name.
    rows = [{"task": task, "answer": WRONG} for task in (RELU, ABS, "relu")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = f"eval rows.jsonl --check-only --json --server {http.url}".split()
    words += ["--problem-column", "task", "--solution-column", "answer"]
    first, second = (json.loads(serving.kbench(tmp_path, *words).stdout) for _ in range(2))
    assert (first["statuses"], second["kept"]) == ({"correct": 2, "incorrect": 1}, 3)
