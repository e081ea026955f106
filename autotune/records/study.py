"""A study as it is stored and shown: what was asked, what was tried and what was decided."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from autotune.job.job import Job
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import Config
from autotune.records.pareto import front_rows
from autotune.records.result import Budget, Point, Result, StoredConfig, first_config, with_later_knobs
from autotune.records.resume import Resume
from autotune.records.script import Script
from autotune.records.stack import StoredSoftware
from autotune.records.start import Start
from autotune.schema import Record

STUDY_FORMAT = 1

# "repeat" reruns a finalist at the real global batch. "check" trains briefly, to compare numerics
# and rehearse a checkpoint; its speed and memory are not the job's.
Role = Literal["baseline", "search", "repeat", "check"]


class Trial(Point):
    """One run of one config. Its `result` says whether the figures are measured, projected or predicted."""

    number: int
    role: Role
    predicted: Result  # before any trial corrected it
    folder: str | None = None  # relative to the study's folder; holds the log and the trace
    wall_s: float = 0.0
    search_id: str = Field("", alias="question")  # the search that it ran for
    subject: StoredConfig | None = None  # the config that this check validates
    # A check of resuming saves a checkpoint in this format, or loads the one that this trial saved.
    saves: CheckpointFormat | None = None
    loads: int | None = None
    job: Job | None = None  # the job that it ran, such as a proxy's; early studies did not record it
    # If `result` is projected, this is the config that really ran in `job`, with its measurement.
    proxy: Point | None = None

    @property
    def conclusive(self) -> bool:
        """Says whether the outcome says something about the config."""
        failure = self.result.failure
        return failure is None or failure.cause not in ("interrupted", "environment")

    @property
    def searched(self) -> bool:
        return self.conclusive and self.role in ("baseline", "search")


class Finalist(Record):
    config: StoredConfig
    speeds: tuple[float, ...]  # tokens/s/GPU of each repeat
    tied: bool  # whether it is within noise of the fastest


class Check(Record):
    """One test of whether a config is safe to train on."""

    config: StoredConfig
    name: str
    status: Literal["passed", "failed", "not tried"]
    detail: str


class BudgetChoice(Point):
    """The config that wins from this memory budget up to the next choice's."""

    least_budget_gib: float


class Recommendation(Record):
    winner: Point | None = None
    baseline: Point | None = None
    gain: float | None = None  # the winner's speed over the baseline's, minus 1; None unless the baseline ran
    keep_baseline: bool = False  # whether nothing beat the baseline by more than noise
    runner_up: Point | None = None  # the safer choice: more headroom and fewer risky features
    full_precision: Point | None = None  # the best full-precision config, if the winner lowers precision
    faster: Point | None = None  # the fastest config that fits, if the winner is the smallest change
    noise: float = 0.0  # speeds that differ by less than this share are tied
    # The configs that are as fast as the winner and need clearly less memory, but lost for being less simple.
    leaner_ties: tuple[StoredConfig, ...] = ()
    finalists: tuple[Finalist, ...] = ()
    checks: tuple[Check, ...] = ()
    starts: tuple[Start, ...] = ()  # the configs that Megatron refused on meta tensors, and then the winner
    by_budget: tuple[BudgetChoice, ...] = ()
    stopped_because: str = ""
    warnings: tuple[str, ...] = ()  # whole sentences, to show prominently
    leanest: Point | None = None  # with no winner: the config that comes nearest to fitting
    advice: tuple[str, ...] = ()  # with no winner: by how much nothing fits, and what would help

    @property
    def winner_checks(self) -> list[Check]:
        return [check for check in self.checks if self.winner and check.config == self.winner.config]

    @property
    def winner_start(self) -> Start | None:
        return next(
            (start for start in self.starts if self.winner and start.config == self.winner.config), None
        )

    @property
    def doubts(self) -> tuple[str, ...]:
        """Warnings about the winner's failed or missing checks. They accompany its config everywhere."""
        start = self.winner_start
        refusal = (str(start),) if start and start.status == "refused" else ()
        if self.winner is None or self.winner.result.backend == "predict":
            return refusal
        if self.winner.result.projection:
            return (*refusal, "This config has run only as a proxy on fewer GPUs, and is unchecked.")
        own = self.winner_checks
        failed = [f"This config failed its {c.name}. {c.detail}" for c in own if c.status == "failed"]
        if untried := ", ".join(check.name for check in own if check.status == "not tried"):
            return (*failed, f"This config has not been checked for: {untried}.")
        return tuple(failed)

    @property
    def named(self) -> dict[str, Point]:
        """The choices beside the winner, under the names that `autotune export --point` takes."""
        choices = {"faster": self.faster, "baseline": self.baseline, "safer": self.runner_up}
        choices["fp32"] = self.full_precision
        return {name: point for name, point in choices.items() if point}


class Setup(Record):
    """The part of a `Request` that is stored with a study, which reports and exports read."""

    format: int = STUDY_FORMAT
    job: Job
    autotune_version: str = ""
    backend: Literal["cuda", "cpu", "predict"]
    software: StoredSoftware = Field(alias="stack")
    versions: dict[str, str] = {}
    python: str | None = None  # the trials' interpreter, if it is not autotune's own
    budget: Budget
    space: str = "default"
    fixed: dict[str, str] = {}
    candidates: int = 0  # legal, distinct configs in the space
    exclusions: tuple[str, ...] = ()  # why the others were left out
    target: str | None = None
    seed: int = 0
    checkpoint: bool = True  # whether to test that the winner saves and loads a checkpoint
    baseline_is_users: bool = False
    user_arguments: tuple[str, ...] = ()  # the user's own run as Megatron-LM arguments, without secrets
    # Held knobs whose value in those arguments the trials do not follow. Exports leave their flags alone.
    ignored_knobs: tuple[str, ...] = ()
    lowered_by_user: tuple[str, ...] = ()  # knobs whose lower precision the user chose themselves
    log_notes: tuple[str, ...] = ()  # sentences on what the log given to --from measured
    ran_out_of_memory: bool = False  # true if that log ends in this error. The smallest change then wins
    resume: Resume | None = None
    saved_under: StoredConfig | None = None  # the config that saved the checkpoint, as trials run it
    script: Script | None = None  # the user's script, if trials run it in place of the built-in trainer
    env: dict[str, str] = {}  # the variables that bear on speed or memory, as trials have them
    measure_on: int | None = None  # how many GPUs trials run on, if that is fewer than the job's
    confirm_command: tuple[str, ...] = ()  # the command that then runs the best few at full size
    # A digest of the budget, the space and the baseline. A folder can hold several searches for one job,
    # and each gets its own allowance of trials.
    search_id: str = Field("", alias="question")

    @property
    def runs_trials(self) -> bool:
        return self.backend != "predict"

    @property
    def projects(self) -> bool:
        return self.evidence == "projected"

    @property
    def evidence(self) -> str:
        if self.runs_trials:
            return "projected" if self.measure_on else "measured"
        return "traced" if self.cannot_predict else "predicted"

    @property
    def cannot_predict(self) -> bool:
        """Says whether the formulas may be far off for this job, so that none of their figures is shown."""
        return bool(self.script and self.script.cannot_predict)

    @property
    def model_is_unknown(self) -> bool:
        """Says whether the user's script trains a model with parts that the predictor does not know."""
        return bool(self.script and self.script.unmodelled)

    @property
    def trial_gpus(self) -> int:
        return self.measure_on or self.job.gpus

    def trial_folder(self, number: int) -> str:
        """Returns a trial's folder, relative to the study's folder."""
        return f"{'proxies' if self.projects else 'trials'}/{number:04}"


class Study(Record):
    setup: Setup
    trials: tuple[Trial, ...] = ()
    projections: tuple[Trial, ...] = ()  # the trials on fewer GPUs that came before those at full size
    # One point for each config that ran: its trials pooled, with `failure` set if it was disqualified.
    points: tuple[Point, ...] = ()
    recommendation: Recommendation = Field(Recommendation(), alias="verdict")
    trial_limit: int | None = None  # the search's limit; set only while the study is unfinished
    stopped_early: str = ""  # a sentence, if a signal, the time budget or a fault ended it

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and "setup" in data):
            return data
        return data | {"setup": with_later_knobs(data["setup"], first_config(data.get("trials")))}

    def label(self, config: Config) -> str:
        baseline = self.recommendation.baseline or next(iter(self.trials), None)
        return config.label(baseline.config if baseline else config)

    @property
    def searched(self) -> int:
        """The number of trials that count against the current search's limit."""
        return sum(trial.searched and trial.search_id == self.setup.search_id for trial in self.trials)

    @property
    def by_budget(self) -> tuple[BudgetChoice, ...]:
        """The winner under each budget. Studies of the first release stored only their front."""
        winner, budget_gib = self.recommendation.winner, self.setup.budget.memory_gib
        return self.recommendation.by_budget or tuple(
            BudgetChoice(least_budget_gib=point.result.memory, config=point.config, result=point.result)
            for point in self.front
            if not (winner and winner.result.memory < point.result.memory <= budget_gib)
        )

    @property
    def front(self) -> list[Point]:
        """The Pareto front, leanest first. It may exceed the GPU budget, but not the host budget."""
        any_gpu = self.setup.budget.but(memory_gib=float("inf"))
        points = [point for point in self.points if any_gpu.admits(point.result)]
        if winner := self.recommendation.winner:
            # A point that seems both faster and leaner than the winner is within noise, or is unconfirmed.
            # One that is known to be as fast and is clearly leaner stays, and takes the winner's place.
            speed, memory = winner.result.speed, winner.result.memory
            ties = [point for point in points if point.config in self.recommendation.leaner_ties]
            points = [
                winner,
                *ties,
                *(p for p in points if p.result.speed < speed or p.result.memory > memory),
            ]
        speeds = np.array([point.result.speed for point in points])
        memories = np.array([point.result.memory for point in points])
        return [points[row] for row in front_rows(speeds, memories)]

    @property
    def front_numbers(self) -> dict[Config, int]:
        """Each front config's number, as `autotune export --point` takes it."""
        return {point.config: number for number, point in enumerate(self.front, start=1)}
