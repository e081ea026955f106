"""Renders the page of `autotune plan --report`, with a chart of cost against days and a table."""

from autotune.planning.plan import Forecast
from autotune.report.page import template


def render_plan(plan: Forecast) -> str:
    """The plan needs a number of tokens. Unless every type has a price, cost is in GPU-hours."""
    priced = all(option.cost for option in plan.options)
    options = [
        {
            "type": option.job.gpu_type,
            "gpus": option.job.gpus,
            "days": option.days,
            "cost": option.cost if priced else option.gpu_hours,
            "mfu": option.job.mfu(option.tokens_per_s_per_gpu),
            "config": str(option.config),
            "chosen": option is plan.cheapest_in_time,
        }
        for option in plan.options
    ]
    data = {"options": options, "deadline": plan.deadline_days, "unit": "cost" if priced else "GPU-hours"}
    return template("plan.html").render(plan=plan, job=plan.request.job, data=data)
