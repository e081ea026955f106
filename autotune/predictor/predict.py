"""Predicts a whole table of configs, or a few configs with their breakdowns."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from autotune.job.correction import Correction
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.arrays import Floats, Rows
from autotune.knobs.config import Config, knob_names
from autotune.knobs.table import ConfigTable
from autotune.predictor.activation_memory import fullest
from autotune.predictor.block_costs import layer_cases
from autotune.predictor.kernel_time import CONSTANTS, Constants
from autotune.predictor.lora import updates_of
from autotune.predictor.optimizer import moments_share
from autotune.predictor.overhead_memory import CUDA_CONTEXT
from autotune.predictor.pipeline import Parts, costliest_stages, total
from autotune.predictor.prediction import Prediction, Predictions
from autotune.predictor.step import FROM_LOG, PassCosts, PassSide, UpdateCosts, UpdateSide, WholeStep, take
from autotune.units import GIB

# Small pieces keep the temporaries in the processor's cache. Pricing has more overhead for each piece.
ROWS_AT_ONCE, ROWS_PRICED_AT_ONCE = 2**13, 2**15


def pass_costs(table: ConfigTable, constants: Constants = CONSTANTS) -> PassCosts:
    """Prices the passes. It hides the optimizer's knobs, so that a cost which wrongly reads one fails."""
    own = table.only(knob_names("kernels", "layout", "passes"))
    return PassCosts(
        *_in_pieces(own, lambda piece: PassSide(piece, costliest_stages(table.model), constants).costs)
    )


def update_costs(table: ConfigTable, constants: Constants = CONSTANTS) -> UpdateCosts:
    own = table.only(knob_names("kernels", "layout", "optimizer"))
    return UpdateCosts(
        *_in_pieces(own, lambda piece: UpdateSide(piece, costliest_stages(table.model), constants).costs)
    )


def predict_table(table: ConfigTable, constants: Constants = CONSTANTS) -> Predictions:
    if not len(table):
        return Predictions(*np.empty((len(Predictions._fields), 0)))
    pass_rows, pass_of = table.groups(knob_names("kernels", "layout", "passes"))
    update_rows, update_of = table.groups(knob_names("kernels", "layout", "optimizer"))
    passes, updates = (
        pass_costs(table.take(pass_rows), constants),
        update_costs(table.take(update_rows), constants),
    )
    return predict_pairs(table.job, table.software, passes, pass_of, updates, update_of, constants)


def predict_pairs(
    job: Job,
    software: Software,
    passes: PassCosts,
    pass_of: Rows,
    updates: UpdateCosts,
    update_of: Rows,
    constants: Constants = CONSTANTS,
) -> Predictions:
    """Predicts the configs that join each column `pass_of[n]` of `passes` to `update_of[n]` of `updates`."""
    figures = np.empty((len(Predictions._fields), len(pass_of)))
    for start in range(0, len(pass_of), ROWS_AT_ONCE):
        pairs = slice(start, start + ROWS_AT_ONCE)
        sides = take(passes, pass_of[pairs]), take(updates, update_of[pairs])
        figures[:, pairs] = WholeStep(job, software, *sides, constants).figures
    return Predictions(*figures)


def load_peak_gib(table: ConfigTable) -> Floats:
    """Returns the least memory in which each row can load a checkpoint.

    Transformer Engine's Adam allocates its two moments again while it still holds the old ones.
    """
    twice = table.software.transformer_engine and table.job.optimizer == "adam"

    def tensors(piece: ConfigTable) -> list[Floats]:
        update = UpdateSide(piece, costliest_stages(table.model), CONSTANTS)
        again = moments_share(updates_of(piece, costliest_stages(table.model))) if twice else 0
        return [(update.costs.state_bytes + again * update.state["optimizer state"]).max(axis=0)]

    names = knob_names("kernels", "layout", "optimizer")
    rows, group = table.groups(names)
    context = CUDA_CONTEXT if table.software.device == "cuda" else 0
    return (_in_pieces(table.take(rows).only(names), tensors)[0][group] + context) / GIB


def time_parts(table: ConfigTable) -> dict[str, Floats]:
    """Returns the parts of each row's step time, on its slowest pipeline stage."""
    labels: list[str] = []

    def parts_of(piece: ConfigTable) -> list[Floats]:
        passes, _, step = _price(piece, costliest_stages(table.model))
        parts = passes.time | step.time
        labels[:] = parts
        return list(parts.values())

    columns = _in_pieces(table, parts_of)
    return dict(zip(labels, columns, strict=True))


def predict_configs(job: Job, configs: Sequence[Config], software: Software) -> list[Prediction]:
    table, by_row = ConfigTable.of(job, software, configs), dict[int, Prediction]()
    for _, rows in table.kernel_groups:
        by_row.update(zip(rows.tolist(), _explain(table.take(rows)), strict=True))
    return [by_row[row] for row in range(len(configs))]


@lru_cache(maxsize=256)
def predict_config(job: Job, config: Config, software: Software) -> Prediction:
    return predict_configs(job, [config], software)[0]


def _in_pieces(table: ConfigTable, price: Callable[[ConfigTable], Sequence[Floats]]) -> list[Floats]:
    """Prices small pieces that each run one choice of kernels. The rows are the last axis of each result."""
    results: list[Floats] = []
    case = layer_cases(table)[1]
    for _, same_kernels in table.kernel_groups:
        # With equal layers next to each other, few of them are priced in more than one piece.
        same_kernels = same_kernels[np.argsort(case[same_kernels], kind="stable")]
        for start in range(0, len(same_kernels), ROWS_PRICED_AT_ONCE):
            rows = same_kernels[start : start + ROWS_PRICED_AT_ONCE]
            figures = price(table.take(rows))
            results = results or [np.empty((*figure.shape[:-1], len(table))) for figure in figures]
            for result, figure in zip(results, figures, strict=True):
                result[..., rows] = figure
    return results


def _price(table: ConfigTable, stages: Sequence[int]) -> tuple[PassSide, UpdateSide, WholeStep]:
    passes, update = PassSide(table, stages, CONSTANTS), UpdateSide(table, stages, CONSTANTS)
    return passes, update, WholeStep(table.job, table.software, passes.costs, update.costs)


def _explain(table: ConfigTable) -> list[Prediction]:
    passes, update, step = _price(table, range(max(table.pp.max(), 2)))
    phases = {phase: fullest(moments) for phase, moments in passes.moments.items()}
    phases["optimizer step"] = update.temporaries
    allocated = np.stack([step.kept + total(parts) for parts in phases.values()], axis=-1) / GIB
    rows, stage = np.arange(len(table)), step.device.argmax(axis=0)
    phase = allocated[stage, rows].argmax(axis=-1)

    memory = dict(update.state)
    for number, parts in enumerate(phases.values()):
        for label, part in parts.items():
            memory[label] = memory.pop(label, 0) + np.where(phase == number, part, 0)
    memory |= {"workspaces": passes.workspaces, **passes.outside}
    memory["allocator reserve"] = memory.get("allocator reserve", 0) + step.reserve
    correction = table.job.correction or Correction()
    memory[FROM_LOG] = correction.extra_memory_gib * GIB
    memory_gib = _by_row(
        {k: np.broadcast_to(v, step.device.shape)[stage, rows] / GIB for k, v in memory.items()}
    )
    # A GPU's mean time can be compared between layouts, which the slowest stage's cannot.
    busy = total(passes.stage_time) + np.zeros(step.device.shape)
    weights = (np.arange(len(busy))[:, None] < table.pp) / table.pp
    means = {label: (weights * part).sum(axis=0) for label, part in passes.stage_time.items()}
    waiting = busy.max(axis=0) - total(means)
    means["waiting for the slowest stage"] = np.where(waiting > 1e-9 * busy.max(axis=0), waiting, 0)
    time_s = _by_row(
        {label: correction.time_factor * s for label, s in (passes.time | means | step.time).items()}
    )
    figures = np.transpose(step.figures).tolist()
    names = list(phases)
    return [
        Prediction(
            **dict(zip(Predictions._fields, figures[row], strict=True)),
            tokens_per_s_per_gpu=table.job.tokens_per_s_per_gpu(figures[row][0]),
            memory_gib=memory_gib[row],
            time_s=time_s[row],
            stage_allocated_gib=tuple(
                dict(zip(names, peaks, strict=True)) for peaks in allocated[:pp, row].tolist()
            ),
            stage_busy_s=tuple((correction.time_factor * busy[:pp, row]).tolist()),
            peak_stage=int(stage[row]),
            peak_phase=names[phase[row]],
        )
        for row, pp in enumerate(table.pp)
    ]


def _by_row(parts: Parts) -> list[dict[str, float]]:
    """Returns each row's parts, without those that are zero."""
    rows = np.transpose(list(parts.values())).tolist()
    return [{label: part for label, part in zip(parts, row, strict=True) if part} for row in rows]
