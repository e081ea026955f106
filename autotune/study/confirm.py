"""After the search: repeat the finalists at the real global batch, then check the winner."""

from autotune.knobs import Config
from autotune.record import Setup
from autotune.study.checks import check_orders
from autotune.study.contest import Contest
from autotune.study.lab import Lab, Order
from autotune.study.plan import predicted_wall_s, request_for
from autotune.study.standings import MAX_DISQUALIFIED, MAX_FINALISTS, Standings

ROUNDS = 2


def confirm(lab: Lab, contest: Contest) -> None:
    """Goes on until the config in the lead has passed, since each failure promotes another."""
    while not lab.stopped_because:
        standings = Standings(contest, lab.trials)
        orders = _missing(standings)
        if not orders or len(standings.disqualified) >= MAX_DISQUALIFIED:
            return
        lab.run_all(orders)


def _missing(standings: Standings) -> list[Order]:
    configs = [point.config for point in standings.finalists]
    # Every other round runs backwards, so that a steady drift of the machine favours nobody.
    repeats = [
        Order(config, "repeat")
        for round_ in range(ROUNDS)
        for config in (reversed(configs) if round_ % 2 else configs)
        if len(standings.repeats[config]) <= round_
    ]
    if repeats or standings.winner is None:
        return repeats
    return check_orders(standings.setup, standings.trials, standings.winner.config)


def predicted_confirm_s(setup: Setup, config: Config) -> float:
    orders = [Order(config, "repeat")] * (ROUNDS * MAX_FINALISTS) + check_orders(setup, [], config)
    return sum(predicted_wall_s(request_for(setup, order)) for order in orders)
