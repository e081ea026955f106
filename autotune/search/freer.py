"""What a search would gain, by the predictor, if the user's checkpoint held fewer knobs."""

from dataclasses import replace

from autotune.errors import InputError
from autotune.options import Options
from autotune.records.resume import Checkpoint, Gain, Resume
from autotune.request import Request
from autotune.search.scope import Scope, scope_of
from autotune.space.candidates import Candidates
from autotune.space.precision import LEAST_GAIN
from autotune.space.quick import quick_candidates


def resume_of(request: Request, options: Options, scope: Scope, candidates: Candidates) -> Resume | None:
    """`candidates` are those of the search with its knobs held."""
    if request.users_config is None:
        return None
    checkpoint = request.checkpoint
    resume = Resume(checkpoint=checkpoint, held=scope.held, held_for_routing=scope.held_for_routing)
    # The predictor's figures say nothing about a script whose model it does not know.
    if checkpoint is None or not scope.held or (request.script and request.script.unmodelled):
        return resume
    row = _likely_winner(candidates)

    def gain(other: Checkpoint | None) -> Gain | None:
        try:
            free = scope_of(replace(request, checkpoint=other), options)
            found = quick_candidates(
                request.job, request.software, free.space, free.rules, request.budget, free.max_depth
            )
        except InputError:
            return None
        found = replace(found, budget=candidates.budget).without_marginal_gains()  # under the same margin
        if (best := _likely_winner(found)) is None:
            return None
        speed = None if row is None else max(float(found.speed[best] / candidates.speed[row]) - 1, 0.0)
        return Gain(config=found.table.config(best), speed=speed)

    resaved = checkpoint.resaved()
    return resume.but(as_new_run=gain(None), if_resaved=resaved and gain(resaved))


def _likely_winner(candidates: Candidates) -> int | None:
    """As in a study, a config that lowers precision wins only if it gains enough."""
    fastest = candidates.fastest(candidates.fits)
    exact = candidates.fastest(candidates.fits & candidates.table.full_precision)
    if fastest is None or exact is None:
        return fastest
    return fastest if candidates.speed[fastest] >= (1 + LEAST_GAIN) * candidates.speed[exact] else exact
