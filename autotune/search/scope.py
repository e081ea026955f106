"""What a search may choose from: the space, with what the user's run, trainer and flags rule out."""

from dataclasses import dataclass

from autotune.errors import InputError, unknown_name
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, Rule
from autotune.options import Options
from autotune.request import Request
from autotune.search import holding
from autotune.search.baseline import hand_tuned
from autotune.space.legal import legal_configs
from autotune.space.precision import depth_limit, lowered_by_user
from autotune.space.pruning import select_candidates
from autotune.space.rules import ExtraRules, violations
from autotune.space.script_limits import safe_part, script_rules
from autotune.space.space import Space, load_space
from autotune.trainers.builtin import trial_rules
from autotune.trainers.export import TARGETS, target_rules
from autotune.trainers.megatron_lm.arguments import Arguments
from autotune.trainers.megatron_lm.knob_flags import flag_of, has_unbatched_muon


@dataclass(frozen=True, kw_only=True)
class Scope:
    space: Space
    rules: ExtraRules
    target: str | None
    baseline: Config | None  # the user's, if it is legal for the job
    max_depth: float  # of micro batches in 16-bit gradients
    lowered_by_user: tuple[str, ...]
    notes: tuple[str, ...]
    # The knobs that the space would vary but that keep the user's values, for each of the two reasons.
    held: dict[str, str]
    held_for_routing: dict[str, str]


def scope_of(request: Request, options: Options) -> Scope:
    job, software, (users, _) = request.job, request.software, request.baseline()
    theirs = request.script.trainer if request.script else request.trainer
    target = options.target or theirs
    if target is not None and (target := target.lower()) not in TARGETS:
        raise unknown_name("target", target, TARGETS)
    space = load_space(str(options.space)).fix(request.fixed).holding(request.held)
    measured = request.resources.backend != "predict"
    sources = (
        request.rules,
        script_rules(software) if request.script else {},
        trial_rules() if measured and not request.script else {},
        target_rules(target, job) if target else {},
        _chosen_precision(request, space),
        _chosen_muon(request),
        holding.checkpoint_rules(request),
    )
    rules = {name: [rule for source in sources for rule in source.get(name, ())] for name in KNOBS}
    baseline, notes = users, []
    if users and request.checkpoint and not options.baseline:  # a null may mean another value on these GPUs
        needed = holding.for_checkpoint(request)
        baseline = users = users.but(**{name: needed[name] for name in needed if KNOBS[name].for_gpus})
    keeps_layout = bool(request.script and request.script.unmodelled)
    if users and (reasons := " ".join(violations(job, software, users))):
        if options.baseline or keeps_layout:
            raise InputError(
                f"Your baseline `{users}` is not legal for this job. {reasons} "
                "Pass one that is with --baseline FILE."
            )
        baseline = None
        notes.append(f"Your run's `{users}` cannot be the baseline here, so a hand-tuned one is. {reasons}")
    if space.follows_baseline:
        space = space.around(baseline or _usual_layout(request, rules))
    elif users:
        space = space.around(users)
    if keeps_layout:
        space = safe_part(space)
    pinned = holding.pinned(request, space, rules)
    routing = {name: value for name, value in holding.for_routing(request).items() if name in pinned}
    resuming = {name: value for name, value in holding.for_checkpoint(request).items() if name in pinned}
    return Scope(
        space=space.fix(pinned),
        rules=rules,
        target=target,
        baseline=baseline,
        max_depth=depth_limit(job, space, baseline),
        lowered_by_user=lowered_by_user(job, space, users),
        notes=tuple(notes),
        held=holding.worth_naming(request, space, resuming),
        held_for_routing=holding.worth_naming(request, space, routing),
    )


def _chosen_precision(request: Request, space: Space) -> ExtraRules:
    """Arguments that ask for full precision by name keep it, unless the space leaves no choice."""

    def keep(knob: Knob) -> list[Rule]:
        words = flag_of(knob).words(knob.default)
        asked = words and words[0] in request.user_arguments and request.users_config
        if not asked or knob.name in lowered_by_user(request.job, space, request.users_config):
            return []
        reason = f"Your arguments ask for {' '.join(words)}, so {knob.name} keeps its full precision."
        return [Rule(reason, lambda t: ~t.equals(knob.name, knob.default))]

    return {name: keep(knob) for name, knob in KNOBS.items() if knob.numerics == "lower precision"}


def _chosen_muon(request: Request) -> ExtraRules:
    name = "muon_ns_batch_size"
    if name in request.fixed or not has_unbatched_muon(Arguments(request.user_arguments)):
        return {}
    reason = "Batching Muon's matrices needs --muon-tp-mode layer_sharded, which would change your update."
    return {name: [Rule(reason, lambda t: t[name] > 1)]}


def _usual_layout(request: Request, rules: ExtraRules) -> Config:
    """The hand-tuned config, or the leanest where none fits."""
    legal = legal_configs(request.job, request.software, load_space("default").fix(request.fixed), rules)
    candidates = select_candidates(legal, request.budget)
    return hand_tuned(candidates) or candidates.table.config(candidates.memory.argmin())
