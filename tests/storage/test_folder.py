import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import as_predicted, failed, problem, run

from autotune.errors import AutotuneError, InputError
from autotune.job.software import Software
from autotune.records.best import load_best, load_front
from autotune.space.space import load_space
from autotune.storage.identity import default_folder
from autotune.storage.journal import Journal
from autotune.storage.study_dir import claimed, load_study
from autotune.study.outputs import write_report

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def story(study):
    return [(trial.role, trial.config) for trial in study.trials if trial.conclusive]


@pytest.mark.slow
def test_a_journal_cut_anywhere_resumes_to_the_same_study(tmp_path):
    """optuna#815: a torn last record, and a lock left by a killed process."""
    whole = run(as_predicted, trials=3, path=tmp_path / "whole.log")
    data = (tmp_path / "whole.log").read_bytes()
    for size in range(7, len(data), len(data) // 13):
        cut = tmp_path / f"{size}.log"
        cut.write_bytes(data[:size])
        (tmp_path / f"{size}.log.lock").symlink_to(cut)
        finished, ran = data[: data.rfind(b"\n", 0, size) + 1].count(b'"wall_s"'), []
        resumed = run(lambda spec, ran=ran: ran.append(spec) or as_predicted(spec), trials=3, path=cut)
        assert story(resumed) == story(whole)
        assert len(ran) == len(whole.trials) - finished


def test_a_journal_damaged_in_the_middle_is_refused_and_kept(tmp_path):
    path = tmp_path / "journal.log"
    run(as_predicted, trials=1, confirming=False, path=path)
    path.write_bytes(damaged := path.read_bytes().replace(b'"op_code"', b"op_code", 3))
    with pytest.raises(AutotuneError, match="damaged"):
        Journal(path, problem().setup)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("cause", ["interrupted", "environment"])
def test_a_trial_that_was_not_the_config_s_fault_stops_the_study_and_is_redone(tmp_path, cause):
    path = tmp_path / "journal.log"
    first = run(lambda spec: failed(cause) if spec.role == "search" else as_predicted(spec), path=path)
    assert [trial.conclusive for trial in first.trials] == [True, False]
    second = run(as_predicted, path=path)
    assert (second.trials[2].config, second.trials[2].result.ok) == (first.trials[1].config, True)


@pytest.mark.parametrize("roles", [("baseline", "search"), ("repeat",), ("check",)])
def test_an_outage_counts_against_no_config(tmp_path, roles):
    def in_outage(spec):
        return failed("crash", f"NCCL error {id(spec)}") if spec.role in roles else as_predicted(spec)

    stopped = run(in_outage, path=tmp_path / "j")
    assert [trial.conclusive for trial in stopped.trials if trial.result.failure] == [False] * 3
    mended, healthy = run(as_predicted, path=tmp_path / "j").recommendation, run(as_predicted).recommendation
    assert (mended.winner, mended.gain, mended.checks) == (healthy.winner, healthy.gain, healthy.checks)


def test_a_disqualification_outlasts_a_change_of_budget(tmp_path):
    leader = run(as_predicted).recommendation.winner.config

    def answer(spec):
        return (
            failed("bad_numerics") if (spec.role, spec.config) == ("repeat", leader) else as_predicted(spec)
        )

    run(answer, path=tmp_path / "j")
    assert (
        run(as_predicted, problem(budget_gib=71.9), path=tmp_path / "j").recommendation.winner.config
        != leader
    )


def test_a_new_budget_gets_new_trials_and_reuses_the_old_ones(tmp_path):
    first = run(as_predicted, trials=3, path=tmp_path / "j")
    lower = problem(budget_gib=45)
    second = run(as_predicted, lower, trials=3, path=tmp_path / "j")
    searched = [trial.config for trial in second.trials if trial.searched]
    assert len(set(searched)) == len(searched) > 3
    assert second.recommendation.winner.result.memory <= 45 < first.recommendation.winner.result.memory


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda s: s.but(job=s.job.but(seq_length=512)), "seq_length was 1024, now 512"),
        (lambda s: s.but(job=s.job.but(gpu_type="a100-80gb")), "gpu_type"),
        (lambda s: s.but(backend="predict"), "backend"),
        (lambda s: s.but(software=Software(transformer_engine=False)), "transformer_engine"),
        (lambda s: s.but(versions={"torch": "9"}), "torch"),
    ],
)
def test_another_study_s_folder_is_refused_untouched(tmp_path, change, named):
    setup = problem().setup
    with claimed(tmp_path, setup):
        pass
    with pytest.raises(InputError, match=named), claimed(tmp_path, change(setup)):
        pass
    assert load_study(tmp_path).setup == setup
    assert default_folder(setup) != default_folder(change(setup))


def test_a_stranger_s_files_are_not_overwritten(tmp_path):
    (tmp_path / "best.yaml").write_text("mine")
    with pytest.raises(InputError, match="belongs to no study"), claimed(tmp_path, problem().setup):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["best.yaml"]


def test_a_second_driver_is_refused_until_the_first_has_died(tmp_path):
    script = (
        "import pathlib, sys\nfrom autotune.storage.lock import locked\n"
        "with locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    setup, pipe = problem().setup, subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", "-c", script, tmp_path], stdin=pipe, stdout=pipe) as first:
        first.stdout.readline()
        with pytest.raises(InputError, match=f"process {first.pid}"), claimed(tmp_path, setup):
            pass
        first.kill()
    with claimed(tmp_path, setup):
        assert load_study(tmp_path).setup == setup


def test_a_stored_format_1_study_opens_whole(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "study")
    study = load_study(folder)
    assert {trial.role for trial in study.trials} == {"baseline", "search", "repeat", "check"}
    assert Journal(folder / "journal.log", study.setup).trials == list(study.trials)
    assert load_best(folder).config == study.recommendation.winner.config
    assert list(load_front(folder).points) == study.front
    assert load_space(str(folder / "space.yaml")).knobs["micro_batch_size"] == (1, 4)
    write_report(folder, study)
    assert str(study.recommendation.winner.config) in (folder / "report.html").read_text()


@pytest.mark.parametrize(("name", "load"), [("study.json", load_study), ("best.yaml", load_best)])
def test_a_later_format_is_refused_with_the_way_on(tmp_path, name, load):
    text = (STORED / name).read_text().replace('"format": 1', '"format": 2').replace("format: 1", "format: 2")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="Upgrade"):
        load(tmp_path)
