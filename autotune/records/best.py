"""`best.yaml` and `pareto.yaml`: the files that carry a study's answer to production."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import model_validator

from autotune.errors import InputError
from autotune.files import dump_yaml, read_mapping
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.kernels import kernels_of
from autotune.models.block import Kernels
from autotune.records.result import Point, Result, StoredConfig, first_config, with_later_knobs
from autotune.records.resume import Resume
from autotune.records.script import Script
from autotune.records.stack import StoredSoftware
from autotune.records.study import Setup, Study
from autotune.schema import Record, check_format

FORMAT = 1
BEST_FILE = "best.yaml"
FRONT_FILE = "pareto.yaml"
CHANGED = (
    "This config's file was changed or cut short after the study wrote it. The study's figures and checks "
    "may belong to another config, so they are left out."
)


class Best(Record):
    """A tuned config with its job and its evidence."""

    format: int = FORMAT
    job: Job
    config: StoredConfig
    env: dict[str, str] = {}
    result: Result
    warnings: tuple[str, ...] = ()  # what its checks found; every export repeats these
    start: str = ""  # whether Megatron started it without a GPU, if no trial ran it at full size
    stack: StoredSoftware = Software()
    user_arguments: tuple[str, ...] = ()
    ignored_knobs: tuple[str, ...] = ()  # as in `Setup`
    resume: Resume | None = None
    script: Script | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, data: Any) -> Any:
        config, stack = (data.get(key) if isinstance(data, dict) else None for key in ("config", "stack"))
        if (
            isinstance(config, dict)
            and isinstance(stack, dict)
            and stack.get("attention") in ("flash", "unfused")
        ):
            data = data | {"config": {"attention_backend": stack["attention"]} | config}
        return with_later_knobs(data, config)

    @property
    def software(self) -> Software:
        return self.stack

    @property
    def kernels(self) -> Kernels:
        return kernels_of(self.config, self.job, self.stack)

    @classmethod
    def of_winner(cls, study: Study) -> "Best":
        assert study.recommendation.winner
        warnings = (*filter(None, [study.stopped_early]), *study.recommendation.doubts)
        start = str(study.recommendation.winner_start or "")
        return cls.of(study.setup, study.recommendation.winner).but(warnings=warnings, start=start)

    @classmethod
    def of(cls, study: "Setup | Front", point: Point) -> "Best":
        env = study.env | point.config.env(study.job)
        result, share = point.result, study.job.real_share
        if result.tokens_per_s_per_gpu and share < 1:
            result = result.but(real_tokens_per_s_per_gpu=result.tokens_per_s_per_gpu * share)
        return cls(config=point.config, env=env, result=result, **_about_the_run(study))


class Front(Record):
    format: int = FORMAT
    job: Job
    stack: StoredSoftware = Software()
    user_arguments: tuple[str, ...] = ()
    ignored_knobs: tuple[str, ...] = ()
    resume: Resume | None = None
    script: Script | None = None
    env: dict[str, str] = {}
    points: tuple[Point, ...]  # leanest first
    named: dict[str, Point] = {}  # those of `Recommendation.named`, which need not be on the front

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, data: Any) -> Any:
        return with_later_knobs(data, first_config(data.get("points"))) if isinstance(data, dict) else data

    @property
    def software(self) -> Software:
        return self.stack


def front_of(study: Study) -> Front:
    named = {name: point for name, point in study.recommendation.named.items() if point.result.ok}
    return Front(env=study.setup.env, points=tuple(study.front), named=named, **_about_the_run(study.setup))


def _about_the_run(study: Setup | Front) -> dict[str, Any]:
    """Returns the fields that both files copy from the study."""
    names = ("job", "user_arguments", "ignored_knobs", "resume", "script")
    return {"stack": study.software} | {name: getattr(study, name) for name in names}


def load_best(path: str | Path) -> Best:
    """Reads a `best.yaml`, or the one in a study's folder."""
    file, document = _read(Path(path), BEST_FILE)
    if "points" in document:
        raise InputError(f"{file} holds a whole front. Pass the {BEST_FILE} beside it.")
    return parse_best(document, file)


def parse_best(document: dict[str, Any], file: object) -> Best:
    written = document.pop("digest", None)  # files of the first release have none
    if written is None or written == _digest(document):
        return Best.parse(document, file)
    best = Best.parse(document | {"result": {"evidence": "predicted", "backend": "predict"}}, file)
    backend = "cpu" if best.stack.device == "cpu" else "predict"  # `autotune train` runs it on this backend
    return best.but(result=best.result.but(backend=backend), start="", warnings=(*best.warnings, CHANGED))


def _digest(document: dict[str, Any]) -> str:
    """Hashes everything that the figures depend on."""
    vouched = {key: value for key, value in document.items() if key not in ("format", "env", "warnings")}
    return hashlib.sha256(json.dumps(vouched, sort_keys=True, default=str).encode()).hexdigest()[:12]


def load_front(path: str | Path) -> Front:
    """Reads a `pareto.yaml`, or the one in a study's folder."""
    file, document = _read(Path(path), FRONT_FILE)
    return Front.parse(document, file)


def load_config(path: str | Path) -> Config:
    """Reads a file of knobs, or the config in a `best.yaml`."""
    file, document = _read(Path(path), BEST_FILE)
    knobs = document.get("config", {key: value for key, value in document.items() if key != "format"})
    return Point.parse(
        {"config": knobs, "result": Result(evidence="predicted", backend="predict")}, file
    ).config


def _read(path: Path, name: str) -> tuple[Path, dict[str, Any]]:
    file = path / name if path.is_dir() else path
    document = {str(key).lower(): value for key, value in read_mapping(file).items()}
    check_format(document, FORMAT, file)
    return file, document


def to_yaml(answer: Best | Front) -> str:
    optional = ["user_arguments", "ignored_knobs", "resume", "script"]
    optional += ["env"] if isinstance(answer, Front) else ["start"]
    document = answer.model_dump(
        mode="json", exclude={name for name in optional if not getattr(answer, name)}
    )
    points: list[Point | Best] = (
        [*answer.points, *answer.named.values()] if isinstance(answer, Front) else [answer]
    )
    entries = [*document["points"], *document["named"].values()] if isinstance(answer, Front) else [document]
    for point, entry in zip(points, entries, strict=True):
        entry["result"] = point.result.model_dump(mode="json", exclude_defaults=True)
    if isinstance(answer, Best):  # near the top, so that a file which was cut short still has it
        document = {"format": FORMAT, "digest": _digest(document)} | document
    return dump_yaml(document)
