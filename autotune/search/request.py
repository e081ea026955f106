"""A command's request once its flags are resolved: the job, where it runs, and what a search may choose."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autotune.cluster.resources import Resources
from autotune.errors import InputError, unknown_name
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.knob import Knob, Rule
from autotune.launch.program import Program
from autotune.logs.comparison import Comparison
from autotune.options import Options
from autotune.records.result import Budget
from autotune.records.resume import Checkpoint
from autotune.records.script import Script
from autotune.search import holding
from autotune.search.baseline import default_baseline
from autotune.space.candidates import Candidates
from autotune.space.legal import legal_configs
from autotune.space.precision import depth_limit, lowered_by_user
from autotune.space.pruning import select_candidates
from autotune.space.quick import quick_candidates
from autotune.space.rules import ExtraRules, release_held, violations
from autotune.space.script_limits import safe_part
from autotune.space.space import Space, load_space
from autotune.trainers.export import target_rules
from autotune.trainers.registry import TARGETS
from autotune.trainers.user_run import explicit_default, uses_unbatched_muon


@dataclass(frozen=True, kw_only=True)
class Request:
    """The space and the rules follow from the fields, so a changed copy answers a what-if question."""

    options: Options  # as the user typed them
    job: Job
    resources: Resources
    software: Software
    budget: Budget
    fixed: dict[str, Any] = field(default_factory=dict)
    usual_batch: int | None = None  # the model's usual global batch, if the job's is that one rounded
    users_config: Config | None = None  # exactly as the user gave it
    # The user's held knobs that trials cannot follow, each with the reason.
    ignored: Mapping[str, str] = field(default_factory=dict)
    user_arguments: tuple[str, ...] = ()
    trainer: str | None = None  # the trainer that those arguments are for
    # What the user's other arguments forbid, and what the code that runs the trials cannot do.
    extra_rules: tuple[ExtraRules, ...] = ()
    checkpoint: Checkpoint | None = None  # the checkpoint that the winner must resume
    log: Comparison | None = None  # what the log given to --from measured
    warnings: tuple[str, ...] = ()
    script: Script | None = None  # the user's script, if trials run it in place of the built-in trainer
    program: Program | None = None  # how to launch that script
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that trials run under

    def with_options(self, **changes: Any) -> "Request":
        return replace(self, options=replace(self.options, **changes))

    def with_warning(self, warning: str) -> "Request":
        return replace(self, warnings=(*self.warnings, warning))

    @property
    def held(self) -> dict[str, Any]:
        """The user's values of the held knobs, which every config keeps where it can."""
        own = self.users_config.held if self.users_config else {}
        return {name: value for name, value in own.items() if name not in self.ignored} | self._local_layers

    @property
    def _local_layers(self) -> dict[str, str]:
        """Without Transformer Engine, a script can only run Megatron's local layers."""
        return {"transformer_impl": "local"} if self.script and not self.software.transformer_engine else {}

    def as_in_trials(self, config: Config) -> Config:
        """Returns one of the user's configs without the values that trials cannot follow."""
        defaults = {name: KNOBS[name].default for name in self.ignored}
        return config.but(**defaults | self._local_layers)

    def runnable_config(self, **changes: Any) -> tuple[Config | None, dict[str, str]]:
        """Returns the user's config as it can run here, and the reason for each held value that it lost."""
        if self.users_config is None:
            return None, {}
        followed = self.as_in_trials(self.users_config)
        return release_held(self.job, self.software, followed.but(**changes), fixed=changes)

    def drop_unsupported_knobs(self, software: Software) -> "Request":
        """Returns the request on `software`, ignoring the user's values that need other software."""
        request, users = replace(self, software=software), self.users_config
        if users is None:
            return request
        if request._local_layers and users.transformer_impl != "local":
            why = "Transformer Engine does not run here, so they use Megatron's local layers."
            request = replace(request, ignored={**self.ignored, "transformer_impl": why})
        anywhere = release_held(self.job, Software(), users, resettable="second round")[1]
        here = release_held(self.job, software, request.as_in_trials(users), resettable="second round")[1]
        if self.checkpoint:  # the knobs that a checkpoint pins count too, since no other value is searched
            needed = self.checkpoint.needs(self.job)
            anywhere |= release_held(self.job, Software(), users, resettable="all")[1]
            lost = release_held(self.job, software, request.as_in_trials(users), resettable="all")[1]
            here |= {name: why for name, why in lost.items() if name in needed}
        return request.ignoring({name: why for name, why in here.items() if name not in anywhere})

    def ignoring(self, reasons: Mapping[str, str]) -> "Request":
        """Returns the request with the user's values of these knobs ignored, unless --fix sets them."""
        own = self.users_config.changes().keys() - self.ignored.keys() if self.users_config else set()
        more = {name: why for name, why in reasons.items() if name in own and name not in self.fixed}
        return replace(self, ignored={**self.ignored, **more})

    @property
    def all_warnings(self) -> list[str]:
        return [*self.warnings, *filter(None, [self.script.unmodelled_warning if self.script else None])]

    def notes(self, **changes: Any) -> Iterator[str]:
        """Yields the sentences to print before any work starts."""
        yield from self.resources.notes
        yield from self.all_warnings
        for name, why in self.ignored.items():
            yield f"Trials run without your {name}, which stays in the export. {why}"
        for name, why in self.runnable_config(**changes)[1].items():
            yield f"The baseline runs without your {name}. {why}"
        if self.job.precision == "fp16":
            yield "In this fp16 run, `bf16-grads` in a config's name stands for fp16 gradients."

    @property
    def target(self) -> str | None:
        """The trainer that must be able to spell the answer."""
        target = self.options.target or self.trainer
        if target is not None and (target := target.lower()) not in TARGETS:
            raise unknown_name("target", target, TARGETS)
        return target

    @cached_property
    def rules(self) -> ExtraRules:
        """Every rule that this request adds to the knobs' own."""
        sources = (
            *self.extra_rules,
            target_rules(self.target, self.job) if self.target else {},
            self._precision_rules(),
            self._muon_rules(),
            holding.checkpoint_rules(self),
        )
        return {name: [rule for source in sources for rule in source.get(name, ())] for name in KNOBS}

    @cached_property
    def _own_config(self) -> Config | None:
        """The user's config on these GPUs, where a null may stand for another value than in their run."""
        users = self.runnable_config()[0]
        if users is None or self.options.baseline:
            return users
        needed = holding.for_checkpoint(self)
        return users.but(**{name: value for name, value in needed.items() if KNOBS[name].for_gpus})

    @cached_property
    def baseline(self) -> Config | None:
        """The user's config, if it is legal for this job."""
        users = self._own_config
        if not (users and (reasons := " ".join(violations(self.job, self.software, users)))):
            return users
        if self.options.baseline or self.model_is_unknown:
            raise InputError(
                f"Your baseline `{users}` is not legal for this job. {reasons} "
                "Pass a legal one with --baseline FILE."
            )
        return None

    def baseline_notes(self) -> Iterator[str]:
        if (users := self._own_config) and not self.baseline:
            reasons = " ".join(violations(self.job, self.software, users))
            yield f"Your run's `{users}` cannot be the baseline here, so the default one is. {reasons}"

    @property
    def model_is_unknown(self) -> bool:
        return bool(self.script and self.script.unmodelled)

    @property
    def ran_out_of_memory(self) -> bool:
        """Says whether the baseline is the config of a log that ends in that error."""
        return bool(self.log and self.log.error and self.baseline and not self.options.baseline)

    @property
    def cannot_predict(self) -> bool:
        return bool(self.script and self.script.cannot_predict)

    @cached_property
    def _listed_space(self) -> Space:
        return load_space(str(self.options.space)).fix(self.fixed).holding(self.held)

    @cached_property
    def free_space(self) -> Space:
        """The space before the user's checkpoint and token dropping pin any knob."""
        space, baseline = self._listed_space, self.baseline
        if space.follows_baseline:
            space = space.around(baseline or self._usual_config())
        elif self._own_config:
            space = space.around(self._own_config)
        return safe_part(space, self.script.has_own_code) if self.script and self.model_is_unknown else space

    @cached_property
    def pinned(self) -> dict[str, Any]:
        return holding.pinned(self)

    @cached_property
    def space(self) -> Space:
        return self.free_space.fix(self.pinned)

    @property
    def max_depth(self) -> float:
        """The most micro batches that a config may add up in 16-bit gradients."""
        return depth_limit(self.job, self.free_space, self.baseline)

    @property
    def lowered_by_user(self) -> tuple[str, ...]:
        return lowered_by_user(self.job, self.free_space, self._own_config)

    def quick_candidates(self, budget: Budget) -> Candidates:
        """Returns the best configs of a rough search. Raises `InputError` if no config is legal."""
        return quick_candidates(self.job, self.software, self.space, self.rules, budget, self.max_depth)

    def _precision_rules(self) -> ExtraRules:
        """Arguments that ask for full precision by name keep it, unless the space leaves no choice."""
        lowered = lowered_by_user(self.job, self._listed_space, self.users_config)

        def keep(knob: Knob) -> list[Rule]:
            flag = explicit_default(self.user_arguments, knob)
            if not (flag and self.users_config) or knob.name in lowered:
                return []
            reason = f"Your arguments ask for {flag}, so {knob.name} keeps its full precision."
            return [Rule(reason, lambda t: ~t.equals(knob.name, knob.default))]

        return {name: keep(knob) for name, knob in KNOBS.items() if knob.numerics == "lower precision"}

    def _muon_rules(self) -> ExtraRules:
        name = "muon_ns_batch_size"
        if name in self.fixed or not uses_unbatched_muon(self.user_arguments):
            return {}
        reason = (
            "Batching Muon's matrices needs --muon-tp-mode layer_sharded, which would change your update."
        )
        return {name: [Rule(reason, lambda t: t[name] > 1)]}

    def _usual_config(self) -> Config:
        """Returns the default baseline, or the leanest config if none fits."""
        legal = legal_configs(self.job, self.software, load_space("default").fix(self.fixed), self.rules)
        candidates = select_candidates(legal, self.budget)
        return default_baseline(candidates) or candidates.table.config(candidates.memory.argmin())
