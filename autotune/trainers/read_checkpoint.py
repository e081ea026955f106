"""Finds the checkpoint that the user's run would load. One is assumed unless we can see there is none."""

import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import Config
from autotune.records.best import Best
from autotune.records.resume import Checkpoint
from autotune.redaction import REDACTED, redact_argument
from autotune.trainers.values import Values
from autotune.trainers.values.flags import key_of, parse, spell
from autotune.trainers.values.job import optimizer_of, precision_of
from autotune.trainers.values.knobs import read_knobs
from autotune.trainers.values.others import LAYOUT_FLAGS, states_run_length

_ON_EACH_NODE = "non_persistent_local_ckpt_dir"
_TRACKER = "latest_checkpointed_iteration.txt"
# A folder counts as having no checkpoint only if it holds nothing but these, and empty folders.
_NO_CHECKPOINT = re.compile(
    r"(?!latest_).*\.(log|out|err|txt|md|sh|sbatch)|tensorboard.*|wandb|logs?|events\..*"
)
# These programs write only where their arguments say. "writing" stands for a redirect.
_PLAIN_STEPS = (
    *("mkdir", "rm", "rmdir", "echo", "tee", "writing", "touch", "chmod", "cp", "mv", "ln", "sed", "find"),
    *("module", "ml", "conda", "pip", "pip3", "uv", "wandb", "nvidia-smi", "scontrol", "mktemp"),
)
_NOT_A_LOCAL_PATH = re.compile(rf"[$`*?{{]|://|{REDACTED}")
_WEIGHTS: dict[CheckpointFormat, CheckpointFormat] = {
    "torch": "torch weights",
    "torch_dist": "torch_dist weights",
    "torch_dist reshardable": "torch_dist weights",
}


class View(NamedTuple):
    """Holds how much of the run's file system we can see."""

    cwd: Path | None = None  # the run's working folder, which only a captured command tells us
    blind: bool = False  # its paths may be those of a container
    has_run: bool = False  # we read its log, so it has saved whatever it saves
    skipped: tuple[str, ...] = ()  # the steps of its script that capture did not run


def checkpoint_of(best: Best) -> Checkpoint | None:
    """Returns the checkpoint that the answer must resume. If an earlier release recorded none, it guesses."""
    if best.resume is not None or not best.user_arguments:
        return best.resume.checkpoint if best.resume else None
    given = parse(best.user_arguments)
    if "pretrained_checkpoint" in given and not (best.script and states_run_length(given)):
        given.pop("finetune", None)  # the trainer may have set it, so the optimizer's state may be loaded
    return find_checkpoint(given, read_knobs(given, best.job.model), None, View(blind=True, has_run=True))


def find_checkpoint(given: Values, config: Config, gpus: int | None, view: View) -> Checkpoint | None:
    """`given`, `config` and `gpus` are all those of the user's own run."""

    def found(folder: str, format: CheckpointFormat | None, weights_only: bool) -> Checkpoint:
        inspected, format = format is not None, format or _format_of_settings(given, config)
        if _is_untested(given, config, weights_only):
            format = "unknown"
        return Checkpoint(
            format=_WEIGHTS.get(format, format) if weights_only else format,
            folder=redact_argument(folder),
            inspected=inspected,
            config=config,
            gpus=gpus,
            optimizer=optimizer_of(given),
            precision=precision_of(given),
        )

    load, save, pretrained = (_text(given, key) for key in ("load", "save", "pretrained_checkpoint"))
    weights_only = "finetune" in given or "no_load_optim" in given
    if load in ("", save):  # the checkpoint is the run's own
        weights_only |= "no_save_optim" in given

    if other := _text(given, "non_persistent_global_ckpt_dir") or _text(given, _ON_EACH_NODE):
        return found(other, None, weights_only)
    if view.has_run and save and not (load and weights_only):
        return found(save, _format_on_disk(save, given, view), weights_only)
    if load and (view.has_run or not _has_none(load, view)):
        return found(load, _format_on_disk(load, given, view), weights_only)
    # A script may add --load only once a step that we skipped has put a checkpoint where it saves.
    if save and not load and any(_may_fill(step, Path(save)) for step in view.skipped):
        return found(save, None, weights_only)
    if pretrained:
        return found(pretrained, _format_on_disk(pretrained, given, view), True)
    return None


def _text(given: Values, key: str) -> str:
    """A flag whose variable expanded to nothing still stands for a folder, but one that we do not know."""
    return (" ".join(spell(key, given[key])[1:]) or "$UNKNOWN") if key in given else ""


def _is_untested(given: Values, config: Config, weights_only: bool) -> bool:
    own_layout = any(key_of(flag) in given for flag in (*LAYOUT_FLAGS, "--use-torch-fsdp2"))
    # The experts' own optimizer fails to load on a stage without experts, unless it is a distributed one.
    spread = config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size is not None
    odd_state = optimizer_of(given) != "adam" or (spread and not config.use_distributed_optimizer)
    return own_layout or _ON_EACH_NODE in given or (odd_state and not weights_only)


def _format_of_settings(given: Values, config: Config) -> CheckpointFormat:
    if "auto_detect_ckpt_format" in given:
        return "unknown"
    name = _text(given, "ckpt_format") or ("fsdp_dtensor" if config.use_megatron_fsdp else "torch_dist")
    if name == "torch_dist":
        by_bucket = config.use_distributed_optimizer and "dist_ckpt_optim_fully_reshardable" not in given
        return "torch_dist" if by_bucket else "torch_dist reshardable"
    return "torch" if name == "torch" else "fsdp_dtensor" if name == "fsdp_dtensor" else "unknown"


def _visible(folder: str, view: View) -> Path | None:
    """Returns the folder on this machine, unless the run may mean a different folder by that name."""
    if view.blind or _NOT_A_LOCAL_PATH.search(folder):
        return None
    path = Path(folder)
    return path if path.is_absolute() else view.cwd and view.cwd / path


def _has_none(folder: str, view: View) -> bool:
    path = _visible(folder, view)
    if path is None or any(_may_fill(step, path) or _is_opaque(step) for step in view.skipped):
        return False
    try:
        return all(_NO_CHECKPOINT.fullmatch(entry.name) or _is_empty(entry) for entry in path.iterdir())
    except FileNotFoundError:
        return view.cwd is not None and _would_be_made(path, view.cwd)
    except OSError:
        return False


def _is_empty(entry: Path) -> bool:
    return entry.is_dir() and not any(entry.iterdir())


def _would_be_made(path: Path, cwd: Path) -> bool:
    """Says whether a missing folder is one that the run will create, and not one on a disk that we lack."""
    if any(each.is_symlink() and not each.exists() for each in (path, *path.parents)):
        return False
    path = path.resolve()
    if cwd != Path(cwd.anchor) and path.is_relative_to(cwd.resolve()):
        return True
    # An empty parent may be a mount point with nothing mounted.
    return len(path.parents) > 2 and path.parent.is_dir() and not _is_empty(path.parent)


def _is_opaque(step: str) -> bool:
    """A program such as `python fetch.py` may fill a folder that its arguments do not name."""
    return Path(step.split()[0]).name not in _PLAIN_STEPS


def _may_fill(step: str, path: Path) -> bool:
    """A step may name the folder by a relative path, or fill it through its parent."""
    program, *words = re.split(r"[\s='\"]+", step.strip())
    if Path(program).name in ("mkdir", "rm", "echo", "tee"):
        return False
    names = {path.name, path.parent.name} - {""}
    return any(path.name in Path(word).parts or Path(word).name in names or "$" in word for word in words)


def _format_on_disk(folder: str, given: Values, view: View) -> CheckpointFormat | None:
    """Returns the format of the checkpoint that Megatron would load, if its files show it."""
    path = _visible(folder, view)
    if path is None or any(_may_fill(step, path) for step in view.skipped):
        return None
    with suppress(OSError, ValueError):
        if (path / "non_persistent").exists():
            return None
        step = ""
        if (path / _TRACKER).is_file():  # otherwise it may be the folder of one iteration
            step = _text(given, "ckpt_step") or (path / _TRACKER).read_text()[:40].strip()
            path /= "release" if step == "release" else f"iter_{int(step):07}"
        format = _format_of_files(path, given)
        return _WEIGHTS.get(format, format) if format and step == "release" else format
    return None


def _format_of_files(path: Path, given: Values) -> CheckpointFormat | None:
    names = {entry.name for entry in path.iterdir()}
    if any(name.startswith("mp_rank_") for name in names):
        return "torch"
    if "metadata.json" not in names:  # PyTorch's own format has only an index, whichever FSDP wrote it
        if ".metadata" not in names:
            return None
        return "fsdp_dtensor" if given.get("ckpt_format") == "fsdp_dtensor" else "unknown"
    if ".metadata" not in names:  # such as zarr
        return "unknown"
    # This index is a pickle, in which each tensor's name is plain text.
    with (path / ".metadata").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as index:
        if index.find(b".bucket_idx_") >= 0:
            return "torch_dist"
        if index.find(b"optimizer.state.exp_avg.") >= 0:
            return "torch_dist reshardable"
        if index.find(b"optimizer.") >= 0:
            return "unknown"
        # Without the distributed optimizer's keys, its state could still be in the common part.
        return "torch_dist weights" if "common.pt" not in names or "no_save_optim" in given else None
