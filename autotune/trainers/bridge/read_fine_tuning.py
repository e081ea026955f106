"""Reads a Bridge recipe's LoRA and its loader of fine-tuning samples, and the rules that the loader adds."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from autotune.errors import InputError
from autotune.job.lora import DEFAULT_TARGETS, Lora
from autotune.knobs.knob import Rule
from autotune.schema import Record
from autotune.space.rules import ExtraRules
from autotune.trainers.varying_rows import FULL_ROWS_NOTE, VARYING_ROWS

Section = dict[str, Any]

_SAMPLES = re.compile(r"SFT|Finetuning|HFDatasetConfig")  # It matches the class of a fine-tuning data set.
_STOCK_SAMPLES = ("GPTSFTDatasetConfig", "FinetuningDatasetConfig")
_WHOLE_MODULE = re.compile(r"linear_(qkv|proj|fc[12]|q_proj|(q|kv)_(down|up)_proj)|router|(in|out)_proj")
# LoRA is priced with each of these options off.
_UNPRICED_OPTIONS = (
    *("dropout", "exclude_modules", "a2a_experimental", "sequence_parallel_input_regather", "lora_dtype"),
    *("normalize_moe_lora", "experts_shared_outer_loras", "use_transformer_engine_op_fuser"),
)


class FineTuning(Record):
    """What a fine-tuning recipe has already, so that an export need not repeat it."""

    lora: Lora | None = None  # the nearest that autotune prices
    packing: Literal["none", "offline", "in_batch", "other"] = "none"
    is_padded: bool = False  # whether every row is padded to the sequence length
    has_dataset_kwargs: bool = True  # without them, `pad_to_max_length` is a field of the data set
    row_length: int | None = None  # This and the next two are settings of offline packing.
    pad_seq_to_mult: int = 1
    pad_cu_seqlens: bool = False

    @property
    def notes(self) -> tuple[str, ...]:
        is_whole = self.is_padded or self.packing in ("offline", "other")
        return () if is_whole else (FULL_ROWS_NOTE,)

    def rules(self, per_token_loss: bool) -> ExtraRules:
        """Returns the rules that keep the recipe's rows and its loss as they are."""

        def rule(reason: str, broken: Any) -> Rule:
            return Rule(reason, broken, own_config="warned")

        multiple = self.pad_seq_to_mult
        rules = {} if self.is_padded else {name: list(each) for name, each in VARYING_ROWS.items()}
        context = rules["context_parallel_size"] = []
        rules["average_in_collective"] = [
            rule(
                "Megatron-Bridge refuses average_in_collective when it fine-tunes with context parallelism.",
                lambda t: t["average_in_collective"] & (t.cp > 1),
            )
        ]
        if not per_token_loss:
            reason = "Context parallelism needs calculate_per_token_loss, which your recipe has off."
            context.append(rule(reason, lambda t: t.cp > 1))
        if self.packing == "in_batch":
            reason = "In-batch packing needs a micro batch of at least 2."
            rules["micro_batch_size"] = [rule(reason, lambda t: t.mbs == 1)]
        if self.packing == "offline":
            reason = f"Your recipe's pad_seq_to_mult of {multiple} does not split over these context ranks."
            context.append(rule(reason, lambda t: (t.cp > 1) & (multiple % (2 * t.cp) != 0)))
            rules["sequence_parallel"] = [
                rule(reason, lambda t: t["sequence_parallel"] & (t.cp > 1) & (multiple % (t.cp * t.tp) != 0))
            ]
            if not self.pad_cu_seqlens:
                reason = "CUDA graphs of packed rows need pad_cu_seqlens, which your recipe has off."
                rules["cuda_graph_impl"] = [rule(reason, lambda t: ~t.equals("cuda_graph_impl", "none"))]
        return rules


def read_fine_tuning(document: Section, values: Section) -> tuple[FineTuning | None, list[str]]:
    """Returns None for a pretraining recipe. The list has what the predictor does not know."""
    dataset, peft = (_mapping(document.get(name)) for name in ("dataset", "peft"))
    # Earlier releases have no switch, and another name for the settings.
    specs = _mapping(dataset.get("offline_packing_specs") or dataset.get("packed_sequence_specs"))
    if not (document.get("peft") or specs or _SAMPLES.search(_class_of(dataset))):
        return None, []
    try:
        found = FineTuning(
            lora=_nearest_lora(peft),
            is_padded=bool((dataset | _mapping(dataset.get("dataset_kwargs"))).get("pad_to_max_length")),
            has_dataset_kwargs="pad_to_max_length" not in dataset,
            row_length=specs.get("packed_sequence_size"),
            pad_seq_to_mult=specs.get("pad_seq_to_mult") or 1,
            pad_cu_seqlens=bool(specs.get("pad_cu_seqlens")),
        )
        unmodelled = list(_unpriced_peft(peft, values)) if document.get("peft") else []
    except (TypeError, ValueError):
        raise InputError("Its peft or its packing has a value of the wrong kind.") from None
    if other := _other_packing(dataset, found.row_length, values["seq_length"]):
        return found.but(packing="other"), [*unmodelled, other]
    if dataset.get("enable_in_batch_packing"):
        return found.but(packing="in_batch", is_padded=False), unmodelled
    return found.but(packing="offline" if specs else "none"), unmodelled


def data_file(document: Section) -> str | None:
    root = _mapping(document.get("dataset")).get("dataset_root")
    if isinstance(root, dict):  # Bridge writes a path as a call.
        root = "/".join(map(str, root.get("_args_", ())))
    return f"{root}/training.jsonl" if root else None


def _mapping(value: Any) -> Section:
    return value if isinstance(value, dict) else {}


def _class_of(section: Section) -> str:
    return str(section.get("_target_", "")).rpartition(".")[2]


def _other_packing(dataset: Section, row_length: int | None, seq_length: int) -> str | None:
    if dataset.get("enable_global_batch_packing"):
        return "global-batch packing (enable_global_batch_packing)"
    if dataset.get("enable_in_batch_packing") and _class_of(dataset) not in _STOCK_SAMPLES:
        return f"in-batch packing of this data set ({_class_of(dataset)})"
    if row_length not in (None, seq_length):
        return f"packed sequences of another length than seq_length (packed_sequence_size={row_length})"
    return None


def _nearest_lora(peft: Section) -> Lora | None:
    if not peft.get("dim"):
        return None
    names = tuple(peft.get("target_modules") or ())
    is_plain = names and all(map(_WHOLE_MODULE.fullmatch, names))
    shares = peft.get("share_expert_adapters", True)
    return Lora(
        rank=peft["dim"], targets=names if is_plain else DEFAULT_TARGETS, share_expert_adapters=shares
    )


def _unpriced_peft(peft: Section, values: Section) -> Iterator[str]:
    if not re.fullmatch(r"megatron\.\w+\.peft\.lora\.LoRA", str(peft.get("_target_"))) or not peft.get("dim"):
        yield f"this kind of PEFT ({_class_of(peft) or 'no _target_'})"
        return
    options = [f"{name}={peft[name]!s:.40}" for name in _UNPRICED_OPTIONS if peft.get(name)]
    if values.get("num_moe_experts") and not peft.get("share_expert_adapters", True):
        options.append("share_expert_adapters=False")
    names = peft.get("target_modules") or ["every linear layer"]
    options += [f"target {name:.60}" for name in names if not _WHOLE_MODULE.fullmatch(name)][:3]
    if options:
        yield f"LoRA with these options ({', '.join(options)})"
