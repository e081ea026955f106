import json
import re
import shutil
import signal
import subprocess
import threading
from contextlib import closing, contextmanager
from datetime import datetime
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect
from scripted import ScriptedExecutor, as_predicted, problem
from slurm_cluster import wait_until
from support import AUTOTUNE, in_process

from autotune import tune
from autotune.files import write_atomic
from autotune.knobs.knob import spell_value
from autotune.records.protocol import REQUEST_FILE
from autotune.storage.study_dir import load_study
from autotune.study import run
from autotune.study.outputs import write_report
from autotune.study.trial_spec import request_for
from autotune.trials.files import progress_path, write_json


@contextmanager
def serving(folder):
    with subprocess.Popen(
        [*AUTOTUNE, "dashboard", folder, "--port", "0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A suite that a script starts in the background inherits an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\?token=\w+", server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()


@pytest.fixture(scope="module")
def served(measured, tmp_path_factory):
    folder = shutil.copytree(measured, tmp_path_factory.mktemp("served") / "study")
    with serving(folder) as address:
        yield folder, address


def ask(address, path, method="GET", body=None, cookie=""):
    """The status and the text of the answer."""
    url, headers = urlsplit(address), {"Content-Type": "application/json", "Cookie": cookie}
    with closing(HTTPConnection(url.netloc)) as connection:
        connection.request(method, f"{path}?{url.query}", body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def detail(address):
    return json.loads(ask(address, "/api/studies/0")[1])


def feasible_front(study):
    fitting = {point.config for point in study.front if study.setup.budget.admits(point.result)}
    return {trial.number for trial in study.trials if trial.searched and trial.config in fitting}


def test_the_best_trials_on_the_page_are_the_feasible_ones(served, page):
    folder, address = served
    study = load_study(folder)
    assert any(point.result.ok and not study.setup.budget.admits(point.result) for point in study.points)
    page.goto(address)
    winner = page.inner_text("#winner")
    page.get_by_role("link", name="optuna-dashboard").click()
    expect(page.locator("#autotune-answer")).to_contain_text(f"Winner: {winner} (", timeout=90_000)
    card = page.locator(".MuiCard-root", has_text="Best Trials")
    card.get_by_text(re.compile(r"Trial \d+")).first.wait_for()  # the card is drawn before its data arrives
    assert set(map(int, re.findall(r"Trial (\d+)", card.inner_text()))) == feasible_front(study)
    first, result = detail(address)["best_trials"][0], study.recommendation.winner.result
    assert first["values"] == [result.speed, result.memory]
    assert {"key": "config", "value": winner} in first["user_attrs"]
    assert not page.get_by_text("Hyperparameter Importance").first.is_visible()


def test_objectives_are_named_and_parameters_readable(served):
    shown = detail(served[1])
    assert shown["objective_names"] == ["tokens/s/GPU", "peak memory (GiB)"]
    assert {p["name"]: p["param_external_value"] for p in shown["trials"][0]["params"]}[
        "grad_reduce_in_fp32"
    ] == spell_value(load_study(served[0]).trials[0].config.grad_reduce_in_fp32)


def test_it_follows_the_study_as_the_driver_rewrites_it(served):
    folder, address = served
    study = load_study(folder)
    tighter = study.but(
        setup=study.setup.but(budget=study.setup.budget.but(memory_gib=study.front[0].result.memory))
    )
    for now in (tighter, study):
        write_atomic(folder / "study.json", now.model_dump_json())
        assert {trial["number"] for trial in detail(address)["best_trials"]} == feasible_front(now)


ROUTES = [
    *("/", "/content", "/live", "/banner.js", "/trials/0003/trial.log", "/dashboard/studies/0", "/api/meta"),
    *("/api/studies", "/api/studies/0", "/csv/0", "/static/bundle.js", "/no/such/page"),
]


@pytest.mark.parametrize("query", ["", "token=", "token=wrong", "token=%C3%A9%FF", "other={token}"])
def test_without_the_token_no_route_answers(served, query):
    folder, address = served
    start, token = address.split("?token=")
    stranger = f"{start}?{query.format(token=token)}"
    answers = {ask(stranger, path) for path in ROUTES}
    answers.add(ask(stranger, "/api/studies/0/note", "PUT", {"version": 1, "body": "Not mine"}))
    ((status, text),) = answers
    assert (status, "needs its token" in text, token in text) == (403, True, False)
    assert not (folder / "dashboard-notes.json").exists()


def test_the_token_sets_a_cookie_that_works_among_other_cookies(served):
    start, token = served[1].split("?token=")
    with urlopen(served[1]) as answer:
        cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
        assert token not in answer.read().decode()
    assert "HttpOnly" in attributes
    assert ask(start, "/live", cookie=f'settings={{"a": [1]}}; {cookie}; x')[0] == 200
    assert ask(start, "/live", cookie=cookie[:-1])[0] == 403


def test_a_browser_needs_each_dashboard_s_token_only_once(served, page):
    folder, first = served
    with serving(folder) as second:
        assert urlsplit(first).query != urlsplit(second).query
        logs = [f"http://{urlsplit(address).netloc}/trials/0003/trial.log" for address in (first, second)]
        page.goto(first)
        assert [page.request.get(log).status for log in logs] == [200, 403]
        page.goto(second.replace("/?", "/dashboard/studies/0?"))
        expect(page.locator("#autotune-answer")).to_contain_text("Winner: ", timeout=90_000)
        assert [page.goto(log).status for log in logs] == [200, 200]


def test_a_taken_port_is_a_clear_error(served):
    done = in_process("dashboard", served[0], "--port", urlsplit(served[1]).port)
    assert (done.returncode, "another --port" in done.stderr) == (2, True)


def test_it_serves_only_the_linked_files_changes_only_notes_and_says_when_the_folder_has_moved(served):
    folder, address = served
    assert ask(address, "/trials/0003/trial.log")[1].startswith("the log says")
    assert ask(address, "/trials/../study.json")[0] == 404
    assert ask(address, "/api/studies/0", "DELETE")[0] == 403
    moved = folder.rename(folder.with_name("elsewhere"))
    status, text = ask(address, "/live")
    moved.rename(folder)
    assert (status, "Has it moved?" in text) == (503, True)


class Gated(ScriptedExecutor):
    """Each trial shows its second step, and ends when the test lets it."""

    def __init__(self, plan):
        super().__init__(plan.setup, as_predicted)
        self.plan, self.gate = plan, threading.Semaphore(0)

    def evaluate(self, number, spec):
        folder = self.plan.folder / self.plan.setup.trial_folder(number)
        folder.mkdir(parents=True)
        write_json(progress_path(folder, 0), {"pid": 1, "phase": "warmup", "steps_done": 1})
        write_atomic(folder / REQUEST_FILE, request_for(self.plan.setup, spec).model_dump_json())
        assert self.gate.acquire(timeout=300)
        return super().evaluate(number, spec)


def test_an_open_page_follows_a_study_to_its_end_and_nothing_served_is_rewritten(page, tmp_path, monkeypatch):
    plan = problem(trials=3, sampler="random", out=tmp_path)
    executor, began = Gated(plan), datetime.now().replace(microsecond=0)
    monkeypatch.setattr(run, "MeasuredExecutor", lambda *_: executor)
    driver = threading.Thread(target=run.run_study, args=[plan], daemon=True)
    driver.start()
    wait_until((tmp_path / "report.html").exists, "the first report")

    def shows(selector, text):
        expect(page.locator(selector)).to_contain_text(text, timeout=90_000)

    with serving(tmp_path) as address:
        page.goto(address)
        page.evaluate("() => { window.neverReloaded = true }")
        shows("#status", "Running, 0 of 3 trials")
        executor.gate.release()
        shows("#status", "Running, 1 of 3 trials; best so far")
        shows("#running", re.compile(r"Trial 1: .*\(step 2 of \d+\)"))
        assert "Keep what you have" not in page.inner_text("main")
        first, second = detail(address)["trials"]
        assert (first["state"], second["state"]) == ("Complete", "Running")
        assert ask(address, "/api/studies/0/0/note", "PUT", {"version": 1, "body": "Ask Sam"})[0] == 204

        executor.gate.release(100)
        shows("#status", "The search stopped because")
        driver.join()
        study, trials = load_study(tmp_path), detail(address)["trials"]
        assert page.inner_text("#winner") == str(study.recommendation.winner.config)
        assert page.evaluate("() => window.neverReloaded")

    assert trials[0] == first | {"note": {"version": 1, "body": "Ask Sam"}}
    assert [trial["state"] for trial in trials] == ["Complete"] * len(study.trials)
    times = [
        datetime.fromisoformat(t[end]) for t in trials for end in ("datetime_start", "datetime_complete")
    ]
    assert [began, *times] == sorted([began, *times]) and times[0] < times[-1]
    assert "Ask Sam" in (tmp_path / "dashboard-notes.json").read_text()


def test_a_note_follows_its_config_when_a_predicted_study_is_made_anew(tmp_path):
    def predict(budget):
        tune("esm2-650m", 2, backend="predict", memory_budget=budget, out=tmp_path)

    def notes():
        trials = detail(address)["trials"]
        configs = [next(a["value"] for a in t["user_attrs"] if a["key"] == "config") for t in trials]
        return dict(zip(configs, (trial["note"]["body"] for trial in trials), strict=True))

    predict("70GiB")
    with serving(tmp_path) as address:
        noted = list(notes())[5]
        assert ask(address, "/api/studies/0/5/note", "PUT", {"version": 1, "body": "Approved"})[0] == 204
        predict("8GiB")
        assert list(notes())[5] != noted
        assert {config for config, body in notes().items() if body} <= {noted}
        assert ask(address, "/api/studies/0/note", "PUT", {"version": 1, "body": "Too slow"})[0] == 204
    predict("70GiB")
    with serving(tmp_path) as address:
        assert {config: body for config, body in notes().items() if body} == {noted: "Approved"}
        assert detail(address)["note"]["body"] == "Too slow"


def test_a_killed_study_is_not_called_running(measured, tmp_path):
    study = load_study(measured)
    write_report(tmp_path, study.but(trial_limit=16))
    assert f"autotune stopped after {study.searched} of 16 trials" in (tmp_path / "report.html").read_text()
