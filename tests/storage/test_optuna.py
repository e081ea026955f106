"""The journal as Optuna's own tools see it, and autotune's use of Optuna's public names alone."""

import ast
import json
import shutil
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from scripted import as_predicted, problem, run

from autotune.knobs.config import Config
from autotune.search.optuna_samplers import OptunaSampler
from autotune.space.space import Space
from autotune.storage import format1
from autotune.storage.journal import Journal
from autotune.storage.params import searched_knobs
from autotune.storage.study_dir import journal_file, load_study

ROOT = Path(__file__).parents[2]
# The loss fusion is none of the first release's knobs.
SEARCHED = {
    "tensor_model_parallel_size": (4, 8),
    "micro_batch_size": (1, 2, 4),
    "cross_entropy_loss_fusion": (False, True),
}


def opened(path):
    storage = JournalStorage(JournalFileBackend(str(path)))
    return optuna.load_study(study_name="autotune", storage=storage), storage


def tried(path, knobs, trials, **more):
    of = problem(Space("own", knobs), **more)
    sampler = OptunaSampler(of.candidates, "random", 0)
    return run(as_predicted, of, trials=trials, sampler=sampler, confirming=False, path=path)


def speed(trial):
    return trial.values[0]


def private_names(source):
    """Finds private modules and names that are imported, and private attributes of any other object."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            names = [ast.unparse(node.args[1]).strip("'")]
        parts = (part for name in names for part in name.split("."))
        yield from (part for part in parts if part.startswith("_") and not part.endswith("__"))


def test_no_module_that_uses_optuna_touches_a_private_name():
    sample = "from optuna.a._file import Lock\nstudy._storage.f(getattr(t, '_trial_id'), self._own)"
    assert set(private_names(sample)) == {"_file", "_storage", "_trial_id"}
    users = [path for path in (ROOT / "autotune").rglob("*.py") if "optuna" in path.read_text()]
    assert {"journal.py", "dashboard.py", "optuna_view.py"} <= {path.name for path in users}
    for path in users:
        assert set(private_names(path.read_text())) <= {"_replace", "_asdict"}, path  # those are NamedTuple's


@pytest.mark.filterwarnings("ignore:PedAnova")
def test_optuna_s_plots_importances_and_dashboard_show_the_searched_knobs(tmp_path):
    ours = tried(tmp_path / "journal.log", SEARCHED, 12)
    study, storage = opened(tmp_path / "journal.log")
    for trial, own in zip(study.trials, ours.trials, strict=True):
        assert trial.params.keys() == SEARCHED.keys()
        assert all(
            getattr(Config.parse(trial.params), name) == getattr(own.config, name) for name in SEARCHED
        )

    slices = optuna.visualization.plot_slice(study, target=speed, target_name="speed")
    assert {axis.title.text for axis in slices.select_xaxes()} == SEARCHED.keys()
    bars = optuna.visualization.plot_param_importances(study, target=lambda t: -speed(t), target_name="speed")
    assert set(bars.data[0].y) == SEARCHED.keys()

    environ = {"PATH_INFO": "/api/studies/0"}
    setup_testing_defaults(environ)
    detail = json.loads(b"".join(optuna_dashboard.wsgi(storage)(environ, lambda *_: None)))
    assert {each["name"] for each in detail["intersection_search_space"]} == SEARCHED.keys()


def test_a_study_continues_with_other_knobs_values_and_budget(tmp_path):
    path = tmp_path / "journal.log"
    tried(path, SEARCHED, 3)
    wider = SEARCHED | {"micro_batch_size": (8,), "overlap_grad_reduce": (False, True)}
    ours = tried(path, wider, 3, budget_gib=79.0)
    study, _ = opened(path)
    assert len(study.trials) == len(ours.trials) == 6
    assert study.trials[-1].params.keys() == wider.keys()
    assert study.trials[-1].params["micro_batch_size"] == 8
    assert optuna.visualization.plot_slice(study, target=speed, target_name="speed").data


@pytest.mark.parametrize("stored", ["format-1", "960d984/autotune-tiny-2xcpu-b6f257"])
def test_a_journal_of_an_earlier_release_keeps_its_parameters(tmp_path, stored):
    folder = shutil.copytree(ROOT / "tests" / "stored" / stored, tmp_path / "study")
    setup, knobs = load_study(folder).setup, searched_knobs(problem(Space("own", SEARCHED)).candidates.table)
    config = Config(micro_batch_size=2, sequence_parallel=True, cross_entropy_loss_fusion=True)
    Journal(folder / journal_file(setup), setup, knobs).start(config)
    first, *_, last = opened(folder / journal_file(setup))[0].trials
    assert last.distributions == first.distributions
    assert list(last.params) == list(format1.KNOBS)
    assert (last.params["micro_batch_size"], last.params["sequence_parallel"]) == (2, True)
    assert Config.parse(last.user_attrs["config"]) == config
