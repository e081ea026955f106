"""Runs the product's own study loop against something other than real ranks."""

from collections.abc import Callable
from contextlib import closing

from autotune.knobs import Config
from autotune.record import Setup, Trial
from autotune.result import Result
from autotune.study.baseline import hand_tuned
from autotune.study.field import Field
from autotune.study.journal import Journal
from autotune.study.lab import Lab, Order
from autotune.study.sampler import FieldSampler
from autotune.study.search import search


class ReplayBench:
    """Answers one order at a time, so a result is revealed only once its config has been proposed."""

    slots = 1

    def __init__(self, reveal: Callable[[Config], Result]) -> None:
        self._reveal = reveal

    def measure(self, number: int, order: Order) -> tuple[Result, None]:
        return self._reveal(order.config), None

    def cancel(self) -> None:
        pass


class ReplayLab(Lab):
    def _in_outage(self) -> bool:
        """A published failure has no log, so failures that look alike prove nothing."""
        return False


def replay(
    field: Field,
    sampler: FieldSampler,
    reveal: Callable[[Config], Result],
    *,
    trials: int,
    baseline: bool = True,
    exhaustive: bool = False,
    until: Callable[[Trial], bool] = lambda trial: False,
) -> list[Trial]:
    setup = Setup(job=field.table.job, backend="cuda", stack=field.table.stack, budget=field.budget)

    def on_finish(trial: Trial) -> None:
        if until(trial):
            lab.stop("the benchmark has its answer")

    with closing(ReplayLab(Journal(None, setup), ReplayBench(reveal), on_finish=on_finish)) as lab:
        search(
            lab,
            sampler,
            lambda points: hand_tuned(field, points) if baseline else None,
            trials=trials,
            exhaustive=exhaustive,
        )
    return lab.trials
