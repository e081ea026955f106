"""Compares the GPU types and counts for a run, each with its best config, its duration and its cost."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.job.gpus import Gpu, load_gpu
from autotune.job.job import Job
from autotune.job.loading import check_gpu_count
from autotune.knobs.config import Config
from autotune.options import Options
from autotune.planning.sizing import Sizes, Sizing
from autotune.predictor.assumptions import gpu_caveats
from autotune.predictor.error_bands import COVERAGE, likely_ranges
from autotune.request import resolve
from autotune.search.request import Request
from autotune.space.candidates import Candidates
from autotune.units import format_gib, parse_count, parse_duration

DAY_S = 86400
USUAL_SIZES = 8
MOST_SIZES = 64


@dataclass(frozen=True, kw_only=True)
class Option:
    job: Job
    config: Config
    tokens_per_s_per_gpu: float
    peak_memory_gib: float
    host_memory_gib: float
    tokens: float | None
    price: float | None  # per GPU-hour

    @property
    def tokens_per_s(self) -> float:
        return self.job.gpus * self.tokens_per_s_per_gpu

    @property
    def days(self) -> float | None:
        """The run's tokens are real ones, so padding only adds time."""
        return self.tokens and self.tokens / (self.tokens_per_s * self.job.real_share) / DAY_S

    @property
    def gpu_hours(self) -> float | None:
        return self.days and 24 * self.days * self.job.gpus

    @property
    def cost(self) -> float | None:
        return self.gpu_hours and self.price and self.gpu_hours * self.price


class LeftOut(NamedTuple):
    gpu_type: str
    gpus: int
    reason: str
    legal: bool  # whether some config is legal there, although none fits


@dataclass(frozen=True, kw_only=True)
class Forecast:
    request: Request
    fewest_gpus: dict[str, int | None]
    options: list[Option]
    left_out: list[LeftOut]
    tokens: float | None
    deadline_days: float | None
    gpu_type_flags: dict[str, str]  # what the user typed for each GPU type, which may be a file's path

    def scaling_efficiency(self, option: Option) -> float:
        """Compares the speed per GPU with this type's best. The fewest GPUs often lack memory."""
        same_type = (o.tokens_per_s_per_gpu for o in self.options if o.job.gpu_type == option.job.gpu_type)
        return option.tokens_per_s_per_gpu / max(same_type)

    def in_time(self, option: Option) -> bool | None:
        return None if self.deadline_days is None else (option.days or 0) <= self.deadline_days

    @property
    def cheapest_in_time(self) -> Option | None:
        """The cheapest option that meets the deadline. Without a price, GPU-hours decide."""
        return min(filter(self.in_time, self.options), key=lambda o: o.cost or o.gpu_hours or 0, default=None)

    def document(self) -> dict[str, Any]:
        return {
            "format": 1,
            "evidence": "predicted",
            "parameters": self.request.job.model.parameters,
            "active_parameters": self.request.job.model.active_parameters,
            "trainable_parameters": self.request.job.trainable_parameters,
            "fewest_gpus": self.fewest_gpus,
            "options": [self._entry(option) for option in self.options],
            "left_out": [each._asdict() for each in self.left_out],
        }

    def _entry(self, option: Option) -> dict[str, Any]:
        step_s = option.job.step_time_s(option.tokens_per_s_per_gpu)
        ranges = likely_ranges(option.job, step_s, option.peak_memory_gib)
        return {
            "gpu_type": option.job.gpu_type,
            "gpus": option.job.gpus,
            "global_batch_size": option.job.global_batch_size,
            "config": option.config.to_dict(),
            "tokens_per_s_per_gpu": option.tokens_per_s_per_gpu,
            "real_tokens_per_s_per_gpu": option.tokens_per_s_per_gpu * option.job.real_share,
            "tokens_per_s": option.tokens_per_s,
            "mfu": option.job.mfu(option.tokens_per_s_per_gpu),
            "scaling_efficiency": self.scaling_efficiency(option),
            "peak_memory_gib": option.peak_memory_gib,
            "host_memory_gib": option.host_memory_gib,
            "days": option.days,
            "gpu_hours": option.gpu_hours,
            "cost": option.cost,
            "error_band": {"coverage": COVERAGE, **ranges} if ranges else None,
            "gpu_caveats": list(gpu_caveats(option.job.gpu)),
            "meets_deadline": self.in_time(option),
            "cheapest_in_time": option is self.cheapest_in_time,
        }


def make_plan(
    options: Options,
    *,
    vet: Callable[[Request, str], Request],
    sizes: Sequence[int] = (),
    gpu_types: Sequence[str] = (),
    tokens: str | None = None,
    prices: Sequence[str] = (),
    deadline: str | None = None,
    on_progress: Callable[[str, float], None] = lambda doing, share: None,
) -> Forecast:
    """`vet` refuses a job for which the formulas do not hold."""
    sizes = sorted(set(sizes))
    for gpus in sizes:
        check_gpu_count(gpus, "--gpus")
    if len(sizes) > MOST_SIZES:
        raise InputError(f"A plan takes at most {MOST_SIZES} values of --gpus, not {len(sizes)}.")
    if tokens is None and (prices or deadline):
        raise InputError("--price and --deadline need the run's length, like --tokens 1T.")
    count = None if tokens is None else parse_count(tokens)
    deadline_days = None if deadline is None else parse_duration(deadline) / DAY_S
    gpus_by_name = _gpus_by_name(gpu_types)
    # The global batch in a file of arguments may depend on the number of GPUs.
    first = sizes[0] if sizes and options.from_file else None
    request = resolve(replace(options, gpus=first, gpu_type=next(iter(gpu_types), None)), default_gpus=1)
    request = vet(request, "A plan")
    gpus_by_name = gpus_by_name or {request.job.gpu_type: request.job.gpu}
    price_of = _prices(prices, gpus_by_name)
    # A plan sizes a whole run from its start, so no checkpoint holds its knobs.
    base = Sizing(replace(request, checkpoint=None).with_options(baseline=None))
    for gpu in gpus_by_name.values():  # refuses a bad budget or precision before any work
        base.but(1, gpu)

    plan = Forecast(
        request=request,
        fewest_gpus={},
        options=[],
        left_out=[],
        tokens=count,
        deadline_days=deadline_days,
        gpu_type_flags={load_gpu(flag).name: flag for flag in gpu_types},
    )
    steps = (len(sizes) or USUAL_SIZES) + 1
    for number, (name, gpu) in enumerate(gpus_by_name.items()):
        on_progress(f"the fewest {name}", number / len(gpus_by_name))
        by_count = Sizes(base, gpu)
        fewest = plan.fewest_gpus[name] = by_count.fewest()
        for done, gpus in enumerate(sizes or _usual_sizes(plan, by_count, fewest), start=1):
            on_progress(f"{gpus:,} x {name}", (number + min(done / steps, 1)) / len(gpus_by_name))
            _add(plan, by_count, gpus, price_of.get(name), exact=bool(sizes))
    if not plan.options and not any(each.legal for each in plan.left_out):
        raise InputError(plan.left_out[0].reason)
    return plan


def _add(plan: Forecast, by_count: Sizes, gpus: int, price: float | None, *, exact: bool) -> None:
    try:
        sizing = by_count[gpus]
        if sizing.candidates.fits.any():
            plan.options.append(_option(sizing.winner(exact=exact), plan.tokens, price))
        else:
            plan.left_out.append(LeftOut(by_count.gpu.name, gpus, _shortfall(sizing), legal=True))
    except InputError as error:
        plan.left_out.append(LeftOut(by_count.gpu.name, gpus, str(error), legal=False))


def _usual_sizes(plan: Forecast, by_count: Sizes, fewest: int | None) -> Iterator[int]:
    """Yields the fewest GPUs that fit, then doublings. It adds more while they help to meet the deadline."""
    if fewest is None:
        yield by_count.node  # one node is tried anyway, so that the output can say why it does not fit
        return
    larger = by_count.doublings(fewest + 1)
    own = [] if plan.request.usual_batch or plan.request.job.gpus < fewest else [plan.request.job.gpus]
    yield from sorted({fewest, *own, *islice(larger, USUAL_SIZES - 1)})
    for gpus in larger:
        *_, before, last = plan.options[:1] + plan.options
        if plan.in_time(last) is not False or last.tokens_per_s < 1.2 * before.tokens_per_s:
            return
        yield gpus


def _option(winner: Candidates, tokens: float | None, price: float | None) -> Option:
    return Option(
        job=winner.table.job,
        config=winner.table.config(0),
        tokens_per_s_per_gpu=float(winner.speed[0]),
        peak_memory_gib=float(winner.memory[0]),
        host_memory_gib=float(winner.host_memory[0]),
        tokens=tokens,
        price=price,
    )


def _shortfall(sizing: Sizing) -> str:
    if math.isinf(sizing.least_gib):
        return f"It needs at least {format_gib(sizing.candidates.host_memory.min())} of host memory per node."
    budget = format_gib(sizing.request.budget.memory_gib)
    return f"It needs at least {format_gib(sizing.least_gib)} per GPU, and the budget is {budget}."


def _gpus_by_name(gpu_types: Sequence[str]) -> dict[str, Gpu]:
    gpus: dict[str, Gpu] = {}
    for gpu in map(load_gpu, gpu_types):
        if gpus.setdefault(gpu.name, gpu) != gpu:
            raise InputError(f"Two different GPU types are named {gpu.name}. Change `name` in one's file.")
    return gpus


def _prices(texts: Sequence[str], gpus: Mapping[str, Gpu]) -> dict[str, float]:
    """Parses `TYPE=2.50`, and a bare `2.50` as the price of every other type."""
    prices: dict[str, float] = {}
    for text in texts:
        name, _, amount = text.rpartition("=")
        try:
            price = float(amount.strip().removeprefix("$"))
        except ValueError:
            price = math.nan
        if not 0 < price < math.inf:
            raise InputError(f"--price is per GPU-hour, like 2.50 or h100=2.50, not {text!r}.")
        if name and name not in gpus and (name := load_gpu(name).name) not in gpus:
            raise InputError(
                f"--price {text} is for a GPU type that is not in the plan. Add it with --gpu-type."
            )
        if prices.setdefault(name, price) != price:
            raise InputError(
                "Two prices are for the same GPUs. Name each one's type, like --price h100=2.50."
            )
    missing = [name for name in gpus if name not in prices]
    if prices and missing and "" not in prices:
        raise InputError(f"{missing[0]} has no price. Add one, like --price {missing[0]}=2.50.")
    return {name: prices.get(name) or prices[""] for name in gpus} if prices else {}
