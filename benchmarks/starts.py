"""Checks the rules against Megatron itself, by starting drawn configs and winners on meta tensors.

    python benchmarks/starts.py legal COUNT [--seed S]    configs that the rules accept
    python benchmarks/starts.py strict COUNT [--seed S]   configs that break exactly one rule
    python benchmarks/starts.py winners [COUNT]           each preset in each precision, at two sizes

A draw depends only on the seed and its number, so `--first N` and `--every K` resume a run or split it.
`--python` names another environment, such as one with another megatron-core. It exits with status 1 if a
legal config does not start.
"""

import argparse
import math
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np

from autotune.cluster.resources import runs_muon
from autotune.errors import InputError, NothingFitsError
from autotune.job.job import PRECISIONS
from autotune.job.loading import make_job
from autotune.job.lora import Lora
from autotune.job.software import Software
from autotune.knobs.config import knobs_in
from autotune.knobs.table import ConfigTable
from autotune.launch.start_server import StartServers
from autotune.models.presets import PRESETS, preset
from autotune.options import Options
from autotune.records.protocol import TrialRequest
from autotune.space.rules import can_act, rules_of
from autotune.study.plan import plan_study
from autotune.study.start import Starter
from autotune.trainers.builtin.adapter import UNSUPPORTED_KNOBS

# One preset for each kind of layer. Mixtures of experts have the most knobs, so they are drawn more often.
DENSE = ("esm2-35m", "esm2-650m", "bert-large", "gpt2-xl", "gpt3-6.7b", "llama2-7b", "llama3-1b")
DENSE += ("llama3.1-8b", "mistral-7b", "qwen2.5-7b", "qwen3-4b", "gemma-7b", "gemma2-9b", "gemma3-12b")
DENSE += ("phi3-medium", "olmo2-7b", "nemotron-h-8b", "qwen3.5-27b")
EXPERTS = ("mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "deepseek-v3.2", "gpt-oss-20b", "olmoe-1b-7b")
EXPERTS += ("qwen3-next-80b-a3b", "nemotron-3-nano", "nemotron-3-super", "glm-4.5-air", "glm-5")
EXPERTS += ("minimax-m2", "llama4-scout")
# The first release on which the built-in trainer has these models, by the start of their names.
SINCE = dict.fromkeys(("qwen3.5", "deepseek-v3.2", "glm-5"), (0, 19)) | {"nemotron": (0, 18)}
SINCE |= dict.fromkeys(("qwen3-next", "deepseek-v3", "glm-4.5"), (0, 16)) | {"gpt-oss": (0, 15)}
GPUS = ("a100-80gb", "l40s-48gb", "h100-80gb", "h100-80gb", "b200-180gb", "gb200-186gb")
# The held knobs that are drawn too, since users often set them. The others keep their defaults.
HELD = {"transformer_impl", "calculate_per_token_loss", "cp_comm_type", "use_tp_pp_dp_mapping"}
HELD |= {"overlap_p2p_comm", "microbatch_group_size_per_vp_stage", "moe_router_padding_for_quantization"}
MOST_EXPERTS = 8


def draw_job(rng):
    """Returns a preset at its real widths. It keeps every kind of layer, but few layers and experts."""
    usual = preset(rng.choice(EXPERTS if rng.random() < 0.45 else DENSE))
    model, layers = usual.model, rng.choice([2, 2, 3, 4, 4, 6, 8])
    of_each_kind = dict.fromkeys(map(model.kind_of_layer.index, model.kind_of_layer))
    kept = list(dict.fromkeys([*of_each_kind, *reversed(range(model.num_layers))]))
    model = model.with_layers(sorted(kept[: max(layers, len(of_each_kind))]))
    if model.moe and model.moe.num_moe_experts > MOST_EXPERTS:
        grouped = {"moe_router_num_groups": 2, "moe_router_group_topk": 1} if model.mla else {}
        experts = {"num_moe_experts": MOST_EXPERTS, "moe_router_topk": 2} | grouped
        model = model.but(moe=model.model_dump()["moe"] | experts)
    gpus, length = rng.choice([1, 2, 4, 8, 8, 16, 16, 32]), usual.seq_length
    while True:
        precision = rng.choice(("bf16", *PRECISIONS))
        try:
            return make_job(
                usual._replace(model=model),
                gpus,
                gpu_type=rng.choice(GPUS),
                seq_length=rng.choice([length] * 5 + [length // 2, length - 2, length - 8, length - 48]),
                global_batch_size=gpus * rng.choice([2, 4, 8, 12]),
                precision=precision,
                optimizer="muon" if rng.random() < 0.05 and precision != "fp16" else "adam",
                lora=Lora(rank=16) if rng.random() < 0.08 else None,
                packed=rng.random() < 0.08,
            )
        except InputError:  # For example, the GPU lacks the precision.
            continue


def broken_rules(knob, table):
    """Returns, for each row, the rules that keep it out of a search."""
    rules = [(rule, np.broadcast_to(rule.broken(table), len(table))) for rule in rules_of(knob, table.job)]
    return [[rule for rule, broken in rules if broken[row]] for row in range(len(table))]


def packed_without_standin(job):
    """Returns the knobs that must keep their defaults in a packed job.

    Only the ring has a stand-in for packed rows, and only without multi-token prediction.
    """
    return {"cp_comm_type", *(["context_parallel_size"] if job.model.mtp_num_layers else [])}


def draw_config(rng, job, software, breaks):
    """Draws knob after knob, as a search lists them. Returns None at a dead end.

    With `breaks`, one knob takes a value that breaks one of its own rules, whose reason is returned too.
    """
    table, reason = ConfigTable(job, software, {}), None
    for knob in knobs_in():
        values = [knob.default]
        if knob.balanced:
            values = [knob.balanced(table).tolist()[0] or knob.default]
            values += [knob.default] if knob.kind == "text" else []
        elif not knob.held or (knob.name in HELD and rng.random() < 0.2):
            values = list(dict.fromkeys([knob.default, *knob.values(job)]))
        if knob.null_means and can_act(knob, table).all():
            values.remove(None)
        if job.packed and knob.name in packed_without_standin(job):
            values = [knob.default]
        options = table.take(np.zeros(len(values), int))
        options = options.with_column(knob.name, tuple(values), np.arange(len(values)))
        broken = broken_rules(knob, options)
        rows = [row for row, rules in enumerate(broken) if not rules]
        own = [row for row, rules in enumerate(broken) if len(rules) == 1 and rules[0] in knob.rules]
        own = [row for row in own if broken[row][0].twin is None]
        if breaks and not reason and own and rng.random() < 0.25:
            rows = [rng.choice(own)]
            reason = broken[rows[0]][0].reason
        if not rows:
            return None
        # The default is favoured, or few configs would have any plain part.
        table = options.take(np.array([0 if 0 in rows and rng.random() < 0.3 else rng.choice(rows)]))
    return (table.config(0), reason) if bool(reason) == breaks else None


def draw(seed, number, starter, breaks=False):
    """Returns a job that the starter's software can run, a config, and the rule that it breaks."""
    rng, software, muon = random.Random(f"{seed} {number}"), software_of(starter), runs_muon(starter.versions)
    while True:
        job = draw_job(rng)
        since = (release for name, release in SINCE.items() if job.model.name.startswith(name))
        if (job.optimizer == "muon" and not muon) or starter.release < next(since, ()):
            continue
        for _ in range(3):
            drawn = draw_config(rng, job, software, breaks)
            # A broken config must still have a rank and a micro batch to start with.
            if drawn and drawn[0].data_parallel_size(job) and drawn[0].micro_batches(job):
                return job, *drawn


def software_of(starter):
    return Software().with_megatron(starter.release)


def start(starter, job, config, builtin=False):
    trial = TrialRequest(
        job=job, config=config, software=software_of(starter), warmup_steps=(), timed_steps=()
    )
    return starter.start(trial, builtin=builtin and not config.changes().keys() & UNSUPPORTED_KNOBS.keys())


def legal(starter, seed, numbers):
    """Yields each draw's number, job and start. Every fifth goes through the built-in trainer."""
    for number in numbers:
        job, config, _ = draw(seed, number, starter)
        yield number, job, start(starter, job, config, builtin=number % 5 == 4)


def winners(starter, numbers):
    """Takes the fewest GPUs that the weights and their state suggest, and eight times as many."""
    cases = [(name, precision, times) for name in PRESETS for precision in PRECISIONS for times in (1, 8)]
    for number, (name, precision, times) in enumerate(cases):
        if number not in numbers:
            continue
        gpu = "b200-180gb" if precision in ("mxfp8", "nvfp4") else "h100-80gb"
        gpus = times * 2 ** max(3, math.ceil(math.log2(preset(name).model.parameters / 1.5e9)))
        with tempfile.TemporaryDirectory() as out:
            try:
                problem = plan_study(
                    Options(name, gpus, gpu_type=gpu, precision=precision, backend="predict", out=out)
                )
            except (InputError, NothingFitsError) as error:
                print(f"{number} no winner: {name} on {gpus} in {precision}. {error}", flush=True)
                continue
        if config := problem.predicted_winner:
            yield number, problem.setup.job, start(starter, problem.setup.job, config)
        else:
            print(f"{number} no winner: {name} on {gpus} in {precision}. Nothing fits.", flush=True)


def report(starts):
    counts, used, began = Counter(), Counter(), time.monotonic()
    for number, job, outcome in starts:
        counts[outcome.status] += 1
        used.update(outcome.config.changes().keys())
        details = "" if outcome.status == "started" else f"\n    {outcome.where}: {outcome.reason}"
        details += f"; without {', '.join(outcome.left_out)}" if outcome.left_out else ""
        print(f"{number} {outcome.status}: {job}, {job.optimizer}: {outcome.config}{details}", flush=True)
    print(f"{dict(counts)} in {time.monotonic() - began:.0f} s")
    never = [knob.name for knob in knobs_in() if not knob.held and not used[knob.name]]
    print(f"Searched knobs that no config set: {', '.join(never) or 'none'}")
    return int(counts.keys() != {"started"})


def strict(starter, seed, numbers):
    """Prints how often Megatron starts a config that breaks each rule.

    A rule whose configs all start is too strict, or guards against what only a GPU would show.
    """
    outcomes = defaultdict(Counter)
    for number in numbers:
        job, config, reason = draw(seed, number, starter, breaks=True)
        outcome = start(starter, job, config)
        if outcome.status == "started" and outcome.left_out:
            continue  # What it ran without may be what breaks the rule.
        outcomes[reason][outcome.status] += 1
        print(f"{number} {outcome.status}: {job}: {config}\n    {reason}\n    {outcome.reason}", flush=True)
    for reason, counts in sorted(outcomes.items(), key=lambda item: -item[1]["started"] / item[1].total()):
        print(f"{counts['started']:3} of {counts.total():3} started: {reason}")
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("legal", "strict", "winners"))
    parser.add_argument("count", type=int, nargs="?", default=1000)
    for name, default in (("--seed", 0), ("--first", 0), ("--every", 1)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--python")
    args = parser.parse_args()
    numbers = range(args.first, args.first + args.count * args.every, args.every)
    with closing(StartServers()) as servers:
        starter = Starter(servers, args.python)
        if args.what == "strict":
            return strict(starter, args.seed, numbers)
        if args.what == "legal":
            return report(legal(starter, args.seed, numbers))
        return report(winners(starter, numbers))


if __name__ == "__main__":
    sys.exit(main())
