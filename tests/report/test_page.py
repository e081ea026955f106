import csv
import json
import re
import shlex
import shutil

import pytest
import yaml
from click.testing import CliRunner
from playwright.sync_api import expect
from scripted import as_predicted, problem, run
from support import TINY_ESM, in_process

from autotune.cli.export import command as export_command
from autotune.knobs.config import KNOBS, Config
from autotune.options import Options
from autotune.records.best import load_best
from autotune.records.script import Script
from autotune.report import wording
from autotune.report.knob_effects import knob_effects
from autotune.report.spreadsheet import trials_csv
from autotune.space.space import Space
from autotune.storage.choose import choose
from autotune.storage.study_dir import load_study
from autotune.study.outputs import write_outputs
from autotune.study.plan import plan_study
from autotune.study.recommendation import predicted_point
from autotune.study.run import run_study

MOVE = "(slider, gib) => { slider.value = gib; slider.dispatchEvent(new Event('input')) }"


@pytest.fixture
def report(page, measured, tmp_path):
    """The page alone, as if copied off the cluster."""
    page.context.set_offline(True)
    page.goto(shutil.copy(measured / "report.html", tmp_path / "copy.html").as_uri())
    page.wait_for_selector("#would-win strong")
    return page


def test_the_first_screen_holds_the_answer(report, measured):
    assert report.inner_text("#winner") == str(load_best(measured).config)
    for text in ("over the baseline", "under the budget", "measured on h100-80gb", "Config to copy"):
        assert report.get_by_text(text).first.bounding_box()["y"] < 768
    report.get_by_role("tab", name="Megatron-LM").click()
    assert "--micro-batch-size" in report.inner_text("[role=tabpanel]:visible")


def test_clicking_a_point_shows_its_config(report, measured):
    marker = report.locator("#front .trace:has(.js-line) .point").first
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    report.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    report.wait_for_selector("#front .hovertext")
    report.mouse.down()
    report.mouse.up()
    report.wait_for_selector("#selected h3:has-text('point 1 of the front')")
    assert all(
        name in report.inner_text("#selected") for name in load_study(measured).front[0].config.changes()
    )


def test_moving_the_budget_shows_which_config_would_win(report, measured):
    study = load_study(measured)
    assert report.inner_text("#would-win strong") == str(study.recommendation.winner.config)
    report.eval_on_selector("#budget", MOVE, study.front[0].result.memory + 0.001)
    assert report.inner_text("#would-win strong") == str(study.front[0].config)
    report.press("#budget", "Home")
    assert report.inner_text("#would-win") == "No config that ran fits this budget."
    assert not report.is_visible("#snippets")


def copied(page, tab):
    """The tab's text, and what the command beside it prints."""
    page.get_by_role("tab", name=tab, exact=True).click()
    return page.text_content("#text"), shlex.split(page.text_content("#command"))[2:]


def exported(folder, monkeypatch, arguments):
    monkeypatch.chdir(folder)
    done = CliRunner().invoke(export_command, arguments, catch_exceptions=False)
    return done.stdout


@pytest.mark.slow
def test_at_five_budgets_the_pick_is_a_new_study_s_and_the_text_is_that_config_s(page, tmp_path, monkeypatch):
    def predict(name, **options):
        return run_study(
            plan_study(Options("llama3-8b", 8, backend="predict", out=tmp_path / name, **options))
        )

    predict("whole", memory_budget="58GiB")  # at the default budget, the baseline itself wins
    page.goto((tmp_path / "whole/report.html").as_uri())
    page.wait_for_selector("#would-win strong")
    picks = set()
    for gib in (24, 33.3, 50, 58, 78):
        winner = predict(str(gib), memory_budget=f"{gib}GiB").recommendation.winner.config
        page.eval_on_selector("#budget", MOVE, gib)
        assert page.inner_text("#would-win strong") == str(winner)
        assert Config.parse(yaml.safe_load(copied(page, "Knobs")[0])) == winner
        text, command = copied(page, "Megatron-LM")
        assert text == exported(tmp_path / "whole", monkeypatch, command)
        assert {"use_distributed_optimizer", "grad_reduce_in_fp32"} <= set(
            yaml.safe_load(copied(page, "Knobs")[0])
        )
        assert choose(tmp_path / "whole", None, f"{gib}GiB")[0].config == winner
        picks.add(winner)
    assert len(picks) >= 4

    study = load_study(tmp_path / "whole")
    number = page.inner_text("#trials tr.winner td")
    assert choose(tmp_path / "whole", number, None)[0].config == study.recommendation.winner.config
    assert study.recommendation.baseline not in study.front


def test_each_named_choice_and_any_trial_has_its_own_text(report, measured, monkeypatch):
    study = load_study(measured)
    report.get_by_role("button", name="Safer").click()
    text, command = copied(report, "Megatron-Bridge")
    assert (command[-2:], text) == (["--point", "safer"], exported(measured, monkeypatch, command))
    text, command = copied(report, "best.yaml")
    assert text == exported(measured, monkeypatch, command)
    report.click("#back")
    assert copied(report, "Knobs")[1] == [".", "--to", "best"]

    trial = next(t for t in study.trials if t.result.ok and t.config not in [p.config for p in study.front])
    assert choose(measured, f"trial-{trial.number}", None)[0].config == trial.config


def test_after_back_the_slider_and_its_text_agree(report):
    report.eval_on_selector("#budget", MOVE, 60)
    report.goto("about:blank")
    report.go_back()
    report.wait_for_function("document.getElementById('budget-value').value")
    assert report.input_value("#budget-value") == f"{float(report.input_value('#budget')):.1f}"


def test_the_winner_is_marked_and_every_word_of_its_name_is_explained(report, measured):
    winner = load_best(measured).config
    assert set(report.locator("#trials tr.winner td.wide").all_inner_texts()) == {f"{winner} winner"}
    assert all(name in report.inner_text("#terms") for name in winner.changes() if KNOBS[name].label)
    assert "Off by -5.7% at the median" in report.inner_text("main")  # the script's memory is 6% higher


def test_the_table_sorts_by_number_with_blanks_last(report):
    for _ in range(2):
        report.click("#trials th:nth-child(4) button")
    cells = report.locator("#trials td:nth-child(4)").all_inner_texts()
    speeds = [float(cell.replace(",", "") or 0) for cell in cells]
    assert speeds == sorted(speeds, reverse=True)
    assert speeds[-1] == 0


def test_names_and_logs_stay_text(report):
    report.click("#trials summary")
    assert "<img src=x" in report.inner_text("h1")
    assert "the log says =cmd()</script><img" in report.inner_text("#trials details")
    assert (report.locator("img").count(), report.title() == "owned") == (0, False)


def test_a_name_in_a_warning_is_shown_as_code_and_stays_text(page, tmp_path, hostile):
    study = run(as_predicted, trials=1, confirming=False)
    warned = study.recommendation.but(warnings=(f"Beware of `{hostile}`.",))
    write_outputs(tmp_path, study.but(recommendation=warned))
    page.goto((tmp_path / "report.html").as_uri())
    assert "</script><img src=x" in page.inner_text(".caveats code")
    assert page.locator("img").count() == 0


def test_nothing_spills_over_a_phone_s_width(report):
    report.set_viewport_size({"width": 375, "height": 740})
    report.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    assert report.locator("#winner").bounding_box()["y"] < 740


def test_on_a_phone_a_knob_and_its_worth_are_on_screen_together(report):
    report.set_viewport_size({"width": 390, "height": 740})
    for table in ("#effects", "#trials"):
        row = report.locator(f"{table} tbody tr").first
        row.scroll_into_view_if_needed()
        for cell in row.locator("th, td:not(:empty)").all():
            expect(cell).to_be_in_viewport(ratio=0.99)


def test_a_plan_is_charted_as_cost_against_days(page, tmp_path):
    flags = "--model esm2-650m --gpus 8 --gpus 64 --tokens 1T --price 2 --deadline 30d"
    options = json.loads(
        in_process("plan", *flags.split(), "--json", "--report", tmp_path / "plan.html").stdout
    )["options"]
    page.goto((tmp_path / "plan.html").as_uri())
    page.wait_for_selector("#chart .point")
    drawn = page.evaluate(
        "() => { const { x, y } = document.getElementById('chart').data[0]; return [x, y] }"
    )
    assert drawn == [[option[name] for option in options] for name in ("days", "cost")]


def test_a_study_where_nothing_fits_opens_too(page, tmp_path):
    write_outputs(tmp_path, run(as_predicted, problem(budget_gib=10)))
    page.goto((tmp_path / "report.html").as_uri())
    assert "over the budget" in page.inner_text("#answer")


def test_the_command_writes_the_report_again(measured, tmp_path):
    folder = shutil.copytree(measured, tmp_path / "moved")
    (folder / "report.html").unlink()
    assert in_process("report", folder).returncode == 0
    assert (folder / "report.html").read_bytes() == (measured / "report.html").read_bytes()


def test_names_stay_text_in_the_spreadsheet_and_in_best_yaml(measured, hostile):
    with (measured / "trials.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(load_study(measured).trials)
    assert rows[3]["model"] == rows[3]["error"] == "'" + hostile.removesuffix("\x1b[31m")
    assert load_best(measured).job.model.name == hostile


@pytest.mark.parametrize("cannot_predict", [False, True])
def test_a_model_that_cannot_be_predicted_has_no_mfu_or_predicted_columns(measured, cannot_predict):
    study = load_study(measured)
    script = Script(command=(), cwd="", trainer="bridge", path="", digest="", cannot_predict=cannot_predict)
    study = study.but(setup=study.setup.but(script=script))
    row = next(csv.DictReader(trials_csv(study).splitlines()))
    shown = [row["mfu"], row["predicted_peak_memory_gib"], wording.mfu(study, study.trials[0].result)]
    assert row["tokens_per_s_per_gpu"] and [figure == "" for figure in shown] == [cannot_predict] * 3


def test_a_knob_s_worth_is_measured_where_it_was_tried_and_none_within_noise():
    """Megatron-LM#827"""
    baseline = Config(tensor_model_parallel_size=4, micro_batch_size=4)
    space = Space(
        "s", {name: (value,) for name, value in vars(baseline).items()} | {"overlap_grad_reduce": (True,)}
    )

    def answer(order):
        return as_predicted(order).but(tokens_per_s_per_gpu=1000 + 3 * order.config.overlap_grad_reduce)

    study = run(answer, problem(space, baseline=baseline))
    effects = {
        (effect.knob, effect.change): effect for effect in knob_effects(study, study.recommendation.winner)
    }
    overlap, smaller = effects["overlap_grad_reduce", "true"], effects["micro_batch_size", "2"]
    assert smaller.cause.endswith("more per step in “waiting for kernel launches”")
    assert (overlap.evidence, overlap.speed) == ("measured", None)
    assert smaller.evidence == "predicted"
    assert -1000 < smaller.speed < 0
    assert smaller.memory_gib < 0


def test_a_knob_that_the_winner_rules_out_is_priced_on_the_nearest_config_where_it_acts():
    staged = Space("s", {"pipeline_model_parallel_size": (8,), "micro_batch_size": (4,)})
    study = run(as_predicted, problem(staged))
    effects = {effect.knob: effect for effect in knob_effects(study, study.recommendation.winner)}
    offload, overlap, average = (
        effects[name]
        for name in ("cpu_offloading_num_layers", "overlap_grad_reduce", "average_in_collective")
    )
    assert offload.memory_gib < -1 and "pp" not in offload.base
    assert (overlap.change, overlap.evidence) == ("true", "predicted") and "pp8" not in overlap.base
    assert average.change == "true" and average.base


def test_no_row_compares_a_value_with_itself(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_ESM))
    fixed = {"transformer_impl": "local", "recompute_granularity": None}
    options = Options(str(tmp_path / "config.json"), 2, backend="predict", fix=fixed, out=tmp_path / "study")
    study = run_study(plan_study(options))
    effects = knob_effects(study, study.recommendation.winner)
    assert "recompute_modules" in [effect.knob for effect in effects]
    assert [effect for effect in effects if effect.value == effect.change] == []


def test_a_predicted_safer_choice_is_not_drawn_among_measurements(page, tmp_path):
    study = run(as_predicted, trials=1, confirming=False)
    untried = predicted_point(study.setup, Config(tensor_model_parallel_size=8))  # as earlier releases stored
    study = study.but(recommendation=study.recommendation.but(runner_up=untried))
    write_outputs(tmp_path, study)
    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_selector("#would-win strong")
    drawn = page.evaluate("() => document.getElementById('front').data.flatMap((trace) => trace.x)")
    assert set(drawn) == {study.recommendation.winner.result.memory}


@pytest.mark.parametrize("fix", [{}, {"tensor_model_parallel_size": 2}], ids=["free", "tp2"])
def test_a_user_s_own_arguments_open_on_their_diff(page, tmp_path, fix):
    (tmp_path / "run.txt").write_text(
        "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --vocab-size 32000 "
        "--max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 64 --bf16"
    )
    flags = {"backend": "predict", "fix": fix, "out": tmp_path / "study"}
    options = Options(gpus=2, from_file=tmp_path / "run.txt", **flags)
    winner = run_study(plan_study(options)).recommendation.winner.config
    page.goto((tmp_path / "study/report.html").as_uri())
    assert page.inner_text("[aria-selected=true]") == "Changes to your script"
    assert re.search(rf"^\+ *--micro-batch-size {winner.micro_batch_size}$", page.inner_text("#text"), re.M)
    if fix:
        assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in page.inner_text("#text")


def test_knob_rows_share_the_measured_scale_and_name_what_the_trainer_cannot_set():
    staged = Space("s", {"pipeline_model_parallel_size": (8,), "micro_batch_size": (4,)})
    whole, half = (
        run(lambda spec, speed=speed: as_predicted(spec, speed), problem(staged)) for speed in (1, 0.5)
    )
    half = half.but(setup=half.setup.but(target="bionemo"))
    at_whole, at_half = (
        {effect.knob: effect for effect in knob_effects(study, study.recommendation.winner)}
        for study in (whole, half)
    )
    offload = at_half["cpu_offloading_num_layers"]
    assert offload.speed == pytest.approx(at_whole[offload.knob].speed / 2)
    assert (offload.missing_in, at_half["micro_batch_size"].missing_in) == ("BioNeMo", "")
