"""The factored, pruned space against full enumeration."""

from dataclasses import replace

import numpy as np
import pytest
from support import tiny_job

from autotune.job.loading import make_job
from autotune.job.software import Software, plain_torch
from autotune.knobs.config import KNOBS
from autotune.records.result import Budget
from autotune.search.baseline import default_baseline
from autotune.space.candidates import Candidates
from autotune.space.dominance import LARGE_GROUP, undominated
from autotune.space.legal import MAX_ROWS, contains, legal_configs
from autotune.space.pruning import first_round, select_candidates
from autotune.space.rules import violations
from autotune.space.space import Space, load_space


def seeded_case(seed):
    random = np.random.default_rng(seed)
    name = random.choice(["esm2-650m", "llama3-1b", "gpt2-large", "bert-large", "llama3-3b"])
    job = make_job(
        str(name),
        int(random.choice([4, 8, 16])),
        gpu_type=str(random.choice(["a100-40gb", "h100", "l40s", "gb200"])),
        gpus_per_node=int(random.choice([1, 2, 4])),
        global_batch_size=int(random.choice([16, 48])),
        optimizer=str(random.choice(["adam", "adam", "muon"])),
    )
    job = job.but(model=job.model.but(num_layers=int(random.integers(5, 13))))
    knobs = (
        {"cross_entropy_loss_fusion": "auto", "attention_backend": ("auto", "unfused")}
        if seed % 3 == 0
        else {}
    )
    legal = legal_configs(
        job, Software() if seed % 4 else plain_torch("cuda"), Space("s", knobs, others="auto")
    )
    everything = Candidates.predict(legal.table, Budget(memory_gib=1))
    host = float(np.quantile(everything.host_memory, 0.97)) if seed % 2 else None
    budget = Budget(
        memory_gib=float(np.quantile(everything.memory, random.uniform(0.05, 0.9))), host_memory_gib=host
    )
    return legal, replace(everything, budget=budget)


@pytest.fixture(scope="module", params=range(12))
def case(request):
    legal, everything = seeded_case(request.param)
    return everything, first_round(legal, everything.budget, size=50)


def front(candidates, full_precision):
    rows = candidates.front(candidates.host_fits & (candidates.table.full_precision | (not full_precision)))
    return candidates.speed[rows], candidates.memory[rows]


@pytest.mark.parametrize("full_precision", [False, True])
def test_the_front_is_exactly_that_of_full_enumeration(case, full_precision):
    everything, pruned = case
    assert len(pruned.table) < len(everything.table)
    np.testing.assert_allclose(front(pruned, full_precision), front(everything, full_precision), rtol=1e-12)


def test_every_value_of_every_knob_keeps_a_candidate(case):
    def values(table):
        return {
            (name, own[code]) for name, (own, codes) in table.columns.items() for code in np.unique(codes)
        }

    everything, pruned = case
    assert values(pruned.table) == values(everything.table)


def test_the_baseline_is_that_of_full_enumeration(case):
    everything, pruned = case
    assert default_baseline(pruned) == default_baseline(everything)


def test_membership_needs_no_enumeration():
    job, space = tiny_job(gpus=4, num_layers=6), load_space("default")
    table = legal_configs(job, Software(), space).table
    random = np.random.default_rng(0)
    inside = 0
    for row, other in random.choice(len(table), (60, 2)):
        config = table.config(row)
        name, value = random.choice(np.array(list(table.config(other).changes(config).items()), object))
        changed = config.but(**{name: value})
        inside += table.find(changed) is not None
        assert contains(job, Software(), space, None, changed) == (table.find(changed) is not None)
    assert 0 < inside < 60


def test_a_space_far_past_the_limit_of_whole_configs_is_still_planned():
    switches = ("cross_entropy_loss_fusion", "bias_dropout_fusion", "create_attention_mask_in_dataloader")
    space = Space(
        "s", dict.fromkeys((*switches, "num_distributed_optimizer_instances"), "auto"), others="auto"
    )
    job = make_job("llama3-70b", 256)
    legal = legal_configs(job, Software(), space)
    candidates = select_candidates(legal, Budget(memory_gib=70))
    assert len(legal) > MAX_ROWS and len(candidates.table) < 100_000
    assert not violations(job, Software(), candidates.table.config(candidates.fastest(candidates.fits)))


SECOND_ROUND = [name for name, knob in KNOBS.items() if knob.first_round]


@pytest.mark.parametrize(
    ("name", "layers", "share"), [("llama3-8b", 6, 0.3), ("qwen3-30b-a3b", 4, 0.3), ("llama3-3b", 8, 0.1)]
)
def test_the_second_round_comes_within_a_percent_of_listing_every_knob(name, layers, share):
    job = make_job(name, 4, gpus_per_node=2, global_batch_size=8, seq_length=2048)
    job = job.but(model=job.model.but(num_layers=layers))
    space = Space("s", {"context_parallel_size": (1,), "bucket_size": (None,)}, others="auto")
    budget = Budget(memory_gib=share * job.gpu.memory_gib)
    listed = replace(space, knobs=dict.fromkeys(SECOND_ROUND, "auto") | space.knobs)
    everything = first_round(legal_configs(job, Software(), listed), budget)
    refined = select_candidates(legal_configs(job, Software(), space), budget)
    best = [c.speed[c.fastest(c.fits)] for c in (refined, everything)]
    assert 0.99 * best[1] <= best[0] <= best[1] * (1 + 1e-9)
    for row in (refined.fastest(refined.fits), *range(-1, -800, -100)):
        assert contains(job, Software(), space, None, refined.table.config(row))


@pytest.mark.parametrize("seed", range(3))
def test_undominated_options_are_those_that_comparing_every_pair_finds(seed):
    """The groups are both small and large, and their costs pull against each other, tie and repeat."""
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat([0, 1, 4, 5], [3, LARGE_GROUP, LARGE_GROUP + 1, 6 * LARGE_GROUP]))
    one, two = random.integers(0, 40, (2, len(groups))).astype(float)
    third = 80 - one - two + random.integers(0, 3, len(groups))
    costs = np.stack([one, 2 * one, two, third, np.zeros(len(groups))])
    no_more = (costs[:, :, None] <= costs[:, None, :]).all(axis=0) & (groups[:, None] == groups)
    # Of equal columns, the first is kept.
    beats = no_more & (~no_more.T | np.triu(no_more, 1))
    kept = undominated(costs, groups)
    assert kept.tolist() == np.flatnonzero(~beats.any(axis=0)).tolist()
    assert 2 * LARGE_GROUP < len(kept) < len(groups)
