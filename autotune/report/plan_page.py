"""Renders the page of `autotune plan --report`: the answer, a chart of cost against days, and a table."""

from typing import Any

from autotune.files import dump_yaml
from autotune.planning.plan import Forecast, Option
from autotune.predictor.assumptions import assumptions, likely_range
from autotune.predictor.predict import predict_config
from autotune.records.result import changes_of
from autotune.report import plan_text
from autotune.report.page import template
from autotune.units import format_gib


def render_plan(plan: Forecast) -> str:
    """The plan needs a number of tokens. Unless every type has a price, cost is in GPU-hours."""
    priced = all(option.cost for option in plan.options)
    options = [_entry(plan, option, priced) for option in plan.options]
    cheapest = min(options, key=lambda option: option["cost"])
    answer = plan_text.answer(plan) or (
        f"The cheapest: {cheapest['gpus']:,} x {cheapest['type']}, {cheapest['days']:,.1f} days, for "
        f"{cheapest['cost']:,.0f}{'' if priced else ' GPU-hours'}."
    )
    soonest = min(options, key=lambda option: option["days"])
    first = next((one for one in options if one["chosen"]), soonest if plan.deadline_days else cheapest)
    data = {
        "options": options,
        "first": options.index(first),
        "deadline": plan.deadline_days,
        "unit": "cost" if priced else "GPU-hours",
    }
    return template("plan.html").render(
        plan=plan,
        job=plan.request.job,
        data=data,
        answer=answer,
        about=list(plan_text.about_the_job(plan)),
        prices={option.job.gpu_type: option.price for option in plan.options if option.price},
        caveats=[*plan.request.all_warnings, *plan_text.caveats(plan)],
    )


def _entry(plan: Forecast, option: Option, priced: bool) -> dict[str, Any]:
    job, config = option.job, option.config
    predicted = predict_config(job, config, plan.request.software).result()
    return {
        "type": job.gpu_type,
        "gpus": job.gpus,
        "batch": job.global_batch_size,
        "days": option.days,
        "cost": option.cost if priced else option.gpu_hours,
        "mfu": job.mfu(option.tokens_per_s_per_gpu),
        "memory": format_gib(option.peak_memory_gib),
        "host": format_gib(option.host_memory_gib),
        "config": str(config),
        "knobs": dump_yaml({"micro_batch_size": config.micro_batch_size} | changes_of(config)),
        "command": plan_text.tuning_command(plan, option),
        "notes": [*likely_range(job, predicted), *assumptions(job, config), *config.precision_warnings(job)],
        "chosen": option is plan.cheapest_in_time,
    }
