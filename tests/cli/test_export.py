"""`autotune export` on a stored study."""

import pytest
from export_cases import ESM, PREDICTED, USER_FLAGS, best_of
from support import in_process

from autotune.cli import main
from autotune.knobs.config import Config
from autotune.records.best import Best, Front, load_best, to_yaml
from autotune.records.result import Point
from autotune.trainers.export import export

POINTS = tuple(
    Point(
        config=Config(tensor_model_parallel_size=2, micro_batch_size=size),
        result=PREDICTED.but(tokens_per_s_per_gpu=speed, peak_memory_gib=memory, memory_budget_gib=70),
    )
    for size, speed, memory in ((1, 100, 40), (2, 200, 50), (4, 201, 60), (8, 300, 75))
)
FRONT = Front(job=ESM, points=POINTS)
WINNER = Best.of(FRONT, POINTS[1])  # the leaner of two that tie


@pytest.fixture
def study(tmp_path):
    (tmp_path / "best.yaml").write_text(to_yaml(WINNER))
    (tmp_path / "pareto.yaml").write_text(to_yaml(FRONT))
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["export", *map(str, arguments)])
        return stopped.value.code, *capsys.readouterr()

    return run


def test_the_export_is_alone_on_stdout(tmp_path):
    best = best_of(user_arguments=tuple(USER_FLAGS.split()), grad_reduce_in_fp32=False)
    (tmp_path / "best.yaml").write_text(to_yaml(best))
    done = in_process("export", tmp_path / "best.yaml", "--to", "Megatron-LM")
    assert (done.returncode, done.stdout) == (0, export(best, "megatron-lm").text)
    assert "+ --grad-reduce-in-bf16" in done.stderr and "Warning: Gradients" in done.stderr


@pytest.mark.parametrize("name", ["", "best.yaml", "pareto.yaml"])
@pytest.mark.parametrize(
    ("choice", "size", "checked"),
    [
        (("--point", 1), 1, False),
        (("--point", 2), 2, True),
        (("--memory-budget", "45GiB"), 1, False),
        (("--memory-budget", "65GiB"), 2, True),
        (("--memory-budget", "99%"), 8, False),
    ],
)
def test_another_point_is_exported_and_says_whether_it_was_checked(run, study, name, choice, size, checked):
    assert "winner's checks" not in "".join(run(study / name, "--to", "bionemo", *choice)[1:])  # None ran.
    measured = [p.but(result=p.result.but(evidence="measured", backend="cuda")) for p in POINTS]
    (study / "best.yaml").write_text(to_yaml(Best.of(FRONT, measured[1])))
    (study / "pareto.yaml").write_text(to_yaml(FRONT.but(points=tuple(measured))))
    status, out, err = run(study / name, "--to", "bionemo", *choice)
    assert status == 0 and f"--micro-batch-size {size}\n" in out
    assert ("winner's checks" in err) == ("not the study's winner" in out) == (not checked)


def test_another_point_says_that_only_the_winner_was_started(run, study):
    (study / "best.yaml").write_text(to_yaml(WINNER.but(start="The winner was started without a GPU.")))
    assert "has not started this config" in run(study, "--to", "bionemo", "--point", 1)[2]
    assert "has not started" not in run(study, "--to", "bionemo", "--point", 2)[2]


def test_a_point_over_the_budget_says_so(run, study):
    assert (
        "75.0 GiB, more than the study's budget of 70.0 GiB" in run(study, "--to", "nemo1", "--point", 4)[2]
    )


def test_a_choice_is_written_as_a_best_yaml(run, study):
    assert run(study, "--to", "best", "--memory-budget", "45GiB", "-o", study / "lean.yaml")[:2] == (0, "")
    lean = load_best(study / "lean.yaml")
    assert (lean.config, lean.env, lean.result.memory_budget_gib) == (POINTS[0].config, WINNER.env, 45)


def test_a_folder_gets_the_trainers_usual_file(run, study):
    run(study, "--to", "bridge", "--out", study)
    assert (study / "bridge.yaml").read_text() == export(WINNER, "bridge").text


def test_a_study_in_which_nothing_fitted_still_has_points(run, study):
    (study / "best.yaml").unlink()
    assert run(study, "--to", "bridge", "--point", 1)[0] == 0
    status, _, said = run(study, "--to", "bridge")
    assert (status, "has no winner" in said) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--memory-budget", "30GiB"), 3, "The leanest needs 40.0 GiB"),
        (("--memory-budget", "1TiB"), 2, "more than the 79.1 GiB"),
        (("--memory-budget", "lots"), 2, "not a size"),
        (("--point", 0), 2, "points 1 to 4"),
        (("--point", 5), 2, "points 1 to 4"),
        (("--point", 1, "--memory-budget", "50GiB"), 2, "not both"),
        (("--point", 1, "--out", "best.yaml"), 2, "the study's own record"),
        (("--point", 1, "--out", "."), 2, "the study's own record"),
        (("--out", "absent/file"), 2, "no folder"),
    ],
)
def test_a_bad_request_changes_nothing(run, study, monkeypatch, arguments, status, message):
    monkeypatch.chdir(study)
    code, out, err = run(study, "--to", "best", *arguments)
    assert (code, out) == (status, "") and message in err
    assert load_best(study) == WINNER


def test_a_best_yaml_away_from_its_own_front_has_no_other_points(run, study):
    (study / "other.yaml").write_text(to_yaml(best_of()))
    assert "from another job" in run(study / "other.yaml", "--to", "bridge", "--point", 1)[2]
    (study / "pareto.yaml").unlink()
    assert "pareto.yaml" in run(study / "best.yaml", "--to", "bridge", "--point", 1)[2]
