"""The Python calls behind `autotune`'s public names."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from autotune.errors import AutotuneError
from autotune.job.software import plain_torch
from autotune.options import Options
from autotune.records.best import Best

P = ParamSpec("P")


def _taking(make: Callable[P, Options]) -> Callable[[Callable[[Options], Best]], Callable[P, Best]]:
    """Turns a function of `Options` into one that takes the parameters of `Options` directly."""

    def decorate(function: Callable[[Options], Best]) -> Callable[P, Best]:
        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> Best:
            return function(make(*arguments, **keywords))

        call.__signature__ = inspect.signature(make).replace(return_annotation=Best)  # type: ignore[attr-defined]
        return call

    return decorate


@_taking(Options)
def tune(options: Options) -> Best:
    """Runs or continues a study, quietly, and returns what it wrote as `best.yaml`.

    The arguments are the command line's flags. `result.evidence` says whether the answer was measured.
    Raises `InputError` for a bad argument, `NothingFitsError`, or `AutotuneError` when trials cannot run.
    """
    from autotune.launch.start_server import StartServers
    from autotune.study.outputs import best_of
    from autotune.study.plan import plan_study
    from autotune.study.run import require_winner, run_study

    with closing(StartServers()) as servers:
        if not options.command and options.backend.lower() in ("auto", "predict"):
            servers.warm_up(options.python)
        study = run_study(plan_study(options), servers=servers)
    require_winner(study)
    return best_of(study)


def predict(model: str | Path | None = None, gpus: int | None = None, **flags: Any) -> dict[str, Any]:
    """Returns what `autotune predict --json` prints for one config. The keywords are that command's flags."""
    from autotune.report.prediction import prediction_document
    from autotune.request import config_to_predict, resolve
    from autotune.study.one_config import trace_config, traced_document
    from autotune.study.trust import check_formulas

    request = check_formulas(resolve(Options(model, gpus, backend="predict", **flags)))
    config = config_to_predict(request)
    if request.cannot_predict:
        return json.loads(json.dumps(traced_document(request, config, trace_config(request, config))))
    return json.loads(json.dumps(prediction_document(request, config)))


def plan(
    model: str | Path | None = None,
    gpus: int | Sequence[int] = (),
    *,
    gpu_type: str | Sequence[str] = (),
    tokens: str | float | None = None,
    price: float | Mapping[str, float] | None = None,
    deadline: str | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Returns what `autotune plan --json` prints. If nothing fits, its `options` is empty.

    The keywords are that command's flags. `price` may also map each GPU type to its own price.
    """
    from autotune.planning.plan import make_plan
    from autotune.study.trust import require_formulas

    prices = [f"{name}={each}" for name, each in price.items()] if isinstance(price, Mapping) else [price]
    return make_plan(
        Options(model, backend="predict", **flags),
        sizes=[gpus] if isinstance(gpus, int) else list(gpus),
        gpu_types=[gpu_type] if isinstance(gpu_type, str) else list(gpu_type),
        tokens=None if tokens is None else str(tokens),
        prices=[str(each) for each in prices if each is not None],
        deadline=deadline,
        vet=require_formulas,
    ).document()


def megatron_configs(best: Best) -> tuple[Any, Any, Any]:
    """Returns Megatron-Core's `TransformerConfig`, `DistributedDataParallelConfig` and `OptimizerConfig`.

    They are built as for a trial, but with the learning rate, decay and betas of the user's own run. This
    imports torch and Megatron, so put `best.env` in the environment first.
    """
    from autotune.models.details import UNRECORDED
    from autotune.space.rules import release_held
    from autotune.trainers.builtin.adapter import check_whole_model
    from autotune.trainers.builtin.settings import add_users_settings, builtin_settings, users_optimizer
    from autotune.trials.builtin import configs
    from autotune.trials.errors import SetupError

    check_whole_model(best.job)
    if not best.job.model.details.recorded:
        warnings.warn(UNRECORDED, stacklevel=2)
    software, config = best.software, best.config
    if software.transformer_engine and not configs.has_transformer_engine():
        warnings.warn("Transformer Engine is not installed, so its fused kernels are left off.", stacklevel=2)
        software = plain_torch("cuda")
        config, _ = release_held(best.job, software, config, resettable="second round")
    settings = builtin_settings(best.job, config, software)
    settings["optimizer"] |= users_optimizer(best.user_arguments)
    add_users_settings(settings, best.user_arguments)
    try:
        return configs.megatron_configs(settings)
    except SetupError as error:
        raise AutotuneError(str(error)) from None
