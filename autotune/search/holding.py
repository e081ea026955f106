"""Pins knobs to the user's values, so that their checkpoint resumes and the same tokens are dropped."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError
from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import drops_tokens
from autotune.knobs.knob import Rule, spell_value
from autotune.knobs.table import ConfigTable
from autotune.space.legal import legal_configs
from autotune.space.rules import ExtraRules, can_act, release_held, violations
from autotune.space.space import AUTO, HELD

if TYPE_CHECKING:
    from autotune.search.request import Request


def for_checkpoint(request: Request) -> dict[str, Any]:
    """Returns the values that the checkpoint needs, except those that --fix sets or trials cannot follow."""
    if request.checkpoint is None:
        return {}
    needed = request.checkpoint.needs(request.job)
    followed = request.as_in_trials(Config(**needed))
    return {name: getattr(followed, name) for name in needed if name not in request.fixed}


def saved_under(request: Request) -> Config | None:
    """Returns the config that saved the checkpoint, as trials would run it, if it is legal for this job."""
    if request.checkpoint is None:
        return None
    own = request.as_in_trials(request.checkpoint.config.but(**request.checkpoint.needs(request.job)))
    own = release_held(request.job, request.software, own, resettable="all")[0]
    return None if violations(request.job, request.software, own) else own


def checkpoint_rules(request: Request) -> ExtraRules:
    """Returns rules for the knobs that may change only within limits, unless --fix exceeds those limits."""
    if (checkpoint := request.checkpoint) is None:
        return {}
    fixed = ConfigTable.of(request.job, request.software, [checkpoint.config.but(**request.fixed)])
    return {
        name: [Rule(f"Your checkpoint fixes {shape.what}.", partial(checkpoint.changes_shape, shape))]
        for name, shape in checkpoint.shapes.items()
        if not checkpoint.changes_shape(shape, fixed)[0]
    }


def for_routing(request: Request) -> dict[str, Any]:
    if request.users_config is None or not drops_tokens(request.job):
        return {}
    own = request.as_in_trials(request.users_config)
    names = (name for name, knob in KNOBS.items() if knob.groups_tokens and name not in request.fixed)
    return {name: getattr(own, name) for name in names}


def pinned(request: Request) -> dict[str, Any]:
    """Returns the values to fix in the space, in addition to those of --fix."""
    space, routing = request.free_space, for_routing(request)
    values = {
        name: value
        for name, value in (for_checkpoint(request) | routing).items()
        if space.listing(name) != HELD or value != KNOBS[name].default
    }
    if not _fix_overrides(request):
        return values
    # The user has overruled one held knob, and others may have to follow it.
    config = release_held(
        request.job, request.software, Config(**values | request.fixed), request.fixed, resettable="all"
    )[0]
    still_legal = {name: value for name, value in values.items() if getattr(config, name) == value}
    any_layout = {name: value for name, value in still_legal.items() if KNOBS[name].group != "layout"}
    for fewer in (values, still_legal, any_layout, routing):
        try:
            legal_configs(request.job, request.software, space.fix(fewer), request.rules)
        except InputError:
            continue
        return fewer
    return {}


def _fix_overrides(request: Request) -> bool:
    needed = request.checkpoint.needs(request.job) if request.checkpoint else {}
    changes_needed = any(needed.get(name, value) != value for name, value in request.fixed.items())
    return changes_needed or _fix_regroups(request)


def _fix_regroups(request: Request) -> bool:
    if request.users_config is None or not drops_tokens(request.job):
        return False
    changed = request.users_config.but(**request.fixed).changes(request.users_config)
    return any(KNOBS[name].groups_tokens for name in changed)


def worth_naming(request: Request) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the pinned knobs that the space would have varied: for the checkpoint, and for routing."""
    return _varied(request, for_checkpoint(request)), _varied(request, for_routing(request))


def _varied(request: Request, wanted: dict[str, Any]) -> dict[str, str]:
    space, values = request.free_space, {name: wanted[name] for name in wanted if name in request.pinned}
    table = ConfigTable.of(request.job, request.software, [Config(**values)])

    def varies(name: str) -> bool:
        listed = space.values(name, request.job)
        balanced = KNOBS[name].balanced and space.listing(name) == AUTO
        follows = values[name] == KNOBS[name].default and values.keys() & set(KNOBS[name].enabled_by)
        return not follows and (bool(balanced) or listed != (values[name],))

    own = request.checkpoint.config if request.checkpoint else Config()
    return {
        name: spell_value(getattr(own, name) if name in request.ignored else value)
        for name, value in values.items()
        if varies(name) and can_act(KNOBS[name], table)[0]
    }
