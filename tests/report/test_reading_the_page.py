"""What a new user does with the pages, in a real browser."""

import re
import shlex
import subprocess
import threading
from dataclasses import replace

import pytest
import yaml
from playwright.sync_api import expect
from scripted import as_predicted, problem, run
from support import AUTOTUNE, in_process

from autotune import load_best
from autotune.predictor.predict import predict_config
from autotune.report.wording import figures
from autotune.storage.study_dir import load_study
from autotune.study.outputs import write_outputs
from autotune.units import format_gib

TRACE = "name => document.getElementById('front').data.find(trace => trace.name === name)"


def open_report(page, folder):
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("#would-win strong")
    return load_study(folder)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    (folder / "space.yaml").write_text(
        "others: default\nknobs: {pipeline_model_parallel_size: [4], expert_model_parallel_size: [8],\n"
        "  moe_grouped_gemm: [true], recompute_granularity: auto, recompute_modules: auto}"
    )
    flags = ["--model=qwen3-30b-a3b", "--gpus=64", "--precision=fp8", "--space", folder / "space.yaml"]
    assert in_process(*flags, "--backend=predict", "--out", folder / "study").returncode == 0
    return folder / "study"


def test_a_clicked_point_is_named_and_marked_and_has_no_talk_of_checks(page, flagship):
    study = open_report(page, flagship[0])
    choice = next(c for c in study.by_budget if c.config not in study.front_numbers and c.result.memory > 18)
    page.evaluate(
        "label => document.getElementById('front').emit('plotly_click', "
        "{ points: [{ customdata: study.points.findIndex(p => p.label === label) }] })",
        study.label(choice.config),
    )
    assert f"the winner from a budget of {format_gib(choice.least_budget_gib)}" in page.inner_text(
        "#selected h3"
    )
    assert study.label(choice.config) in page.inner_text("#selected")
    assert page.evaluate(TRACE, "selected")["x"] == [choice.result.memory]
    for tab in ("Knobs", "Megatron-LM"):
        page.get_by_role("tab", name=tab, exact=True).click()
        assert "checks" not in page.inner_text("#snippets")


def test_a_typed_budget_gives_that_configs_own_caveats(page, flagship):
    study = open_report(page, flagship[0])
    page.fill("#budget-value", "50")
    choice = [c for c in study.by_budget if c.least_budget_gib <= 50][-1]
    assert page.inner_text("#would-win strong") == study.label(choice.config)
    assert page.input_value("#budget") == "50" == page.input_value("#budget-value")
    assert choice.result.host_memory_gib > 2 * study.recommendation.winner.result.host_memory_gib
    assert f"needs {format_gib(choice.result.host_memory_gib)} of host memory" in page.inner_text("#selected")


def test_the_knob_table_gives_its_reasons(page, flagship):
    open_report(page, flagship[0])
    assert "ruled out: a step adds up" in page.inner_text(
        "#effects tr:has-text('grad_reduce_in_fp32') >> nth=0"
    )
    assert "per step in “recompute”" in page.inner_text(
        "#effects tr:has(th:text-is('recompute_granularity')) >> nth=0"
    )


@pytest.mark.parametrize("width", [1366, 360])
def test_the_picture_has_every_layer_of_the_baseline_and_the_selected_config(page, flagship, width):
    page.set_viewport_size({"width": width, "height": 768})
    study = open_report(page, flagship[0])
    tables = page.locator("#stages table")
    for table, point in zip(
        tables.all(), (study.recommendation.winner, study.recommendation.baseline), strict=True
    ):
        assert table.locator("tbody tr").count() == point.config.pipeline_model_parallel_size
        assert table.locator(".layer:not(.end)").count() == 48
        assert format_gib(point.result.peak_allocated_gib) in table.inner_text()
        box = table.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= width
    page.fill("#budget-value", "20")
    assert page.inner_text("#would-win strong") in page.inner_text("#stages > div >> nth=0")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_the_header_gives_the_precision_and_the_data_parallel_size(page, experts):
    open_report(page, experts)
    assert "fp8" in page.inner_text("header") and "data-parallel size is 16" in page.inner_text("header")
    assert "attention + experts" in page.inner_text("#layer-key")


def test_best_so_far_has_the_trials_own_figures_and_ends_at_the_winner(page, measured):
    study = open_report(page, measured)
    page.wait_for_selector("#progress .point")
    line, dots = page.evaluate("() => document.getElementById('progress').data")
    timed = {t.number: t for t in study.trials if t.result.speed and t.role != "check"}
    assert dict(zip(dots["x"], dots["y"], strict=True)) == {n: t.result.speed for n, t in timed.items()}
    winner = study.recommendation.winner.config
    assert line["y"][-1] == max(t.result.speed for t in timed.values() if t.config == winner)


def test_a_projected_study_shows_what_was_measured_beside_its_projection(page, tmp_path):
    of = problem()
    of = replace(of, setup=of.setup.but(measure_on=4))

    def on_proxy(spec):
        result = predict_config(spec.job, spec.config, of.setup.software).result()
        return result.but(evidence="measured", backend="cuda", device="h100-80gb")

    write_outputs(tmp_path, run(on_proxy, of, trials=2, confirming=False))
    study = open_report(page, tmp_path)
    (trial,) = [trial for trial in study.trials if trial.config == study.recommendation.winner.config]
    assert f"was measured at {figures(trial.proxy.result)}" in page.inner_text("#answer")
    assert f"proxy measured at {figures(trial.proxy.result)}" in page.inner_text("#trials")


def test_when_nothing_fits_the_page_shows_where_the_memory_goes(page, tmp_path):
    write_outputs(tmp_path, run(as_predicted, problem(budget_gib=10)))
    page.goto((tmp_path / "report.html").as_uri())
    assert "of host memory per node" in page.inner_text("#answer")
    assert re.search(r"Leanest config.*optimizer state", page.inner_text(".bars >> nth=0"), re.DOTALL)


def test_a_plans_page_leads_with_the_answer_and_gives_each_rows_config_and_command(page, tmp_path):
    flags = "--model esm2-650m --gpus 8 --gpus 16 --tokens 100B --price 2 --deadline 30d --space memory"
    said = in_process("plan", *flags.split(), "--report", tmp_path / "plan.html").stdout
    page.goto((tmp_path / "plan.html").as_uri())
    assert page.inner_text("#answer") in said and page.locator("#answer").bounding_box()["y"] < 200
    assert re.search(r"sequence 1024.*costs 2\.00.*deadline is 30 days", page.inner_text("#job"), re.DOTALL)
    assert all(line in page.inner_text(".caveats") for line in said.splitlines()[-3:-1])
    page.click("tr[data-option='1']")
    assert re.search(r"global batch of .* on each GPU.* of host memory", page.inner_text("#figures"))
    assert page.inner_text("#notes").startswith("Expect ")
    command = shlex.split(page.inner_text("#command"))[1:]
    assert in_process(*command, "--backend=predict", "--out", tmp_path / "study").returncode == 0
    best, knobs = load_best(tmp_path / "study"), yaml.safe_load(page.inner_text("#knobs"))
    assert best.job.gpus == 16 and type(best.config).parse(knobs) == best.config


def test_the_dashboard_waits_for_its_study_and_keeps_the_sorted_view(page, measured, tmp_path):
    folder, study = tmp_path / "study", load_study(measured)
    command = [*AUTOTUNE, "dashboard", folder, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(300, server.kill)
        watchdog.start()
        try:
            assert server.stdout.readline().startswith("Waiting for a study")
            folder.mkdir()
            write_outputs(folder, study.but(trials=study.trials[:-1]))
            page.goto(re.search(r"http\S+", server.stdout.readline())[0])
            for _ in range(2):
                page.get_by_role("button", name="Peak", exact=False).click()
            write_outputs(folder, study)
            expect(page.locator("#trials tbody tr")).to_have_count(len(study.trials), timeout=90_000)
            cells = page.locator("#trials tbody td:nth-child(5)").all()
            peaks = [float(value) for cell in cells if (value := cell.get_attribute("data-value"))]
            assert peaks == sorted(peaks, reverse=True) and len(set(peaks)) > 2
            page.goto("about:blank")
        finally:
            watchdog.cancel()
            server.kill()
