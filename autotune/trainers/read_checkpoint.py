"""Which checkpoint the user's run would load. One is assumed unless we can see that there is none."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune.errors import InputError
from autotune.files import read_lines
from autotune.knobs.checkpoints import CheckpointFormat
from autotune.knobs.config import Config
from autotune.records.resume import Checkpoint
from autotune.redaction import REDACTED, Redactor, redact_argument
from autotune.trainers.arguments import Arguments
from autotune.trainers.captured import Captured
from autotune.trainers.megatron_lm.knob_flags import optimizer_of, precision_of
from autotune.trainers.megatron_lm.read_log import as_flags, has_dump
from autotune.trainers.megatron_lm.read_run import UserRun, read_user_run

# With these, the checkpoint's layout is not the one that the knobs describe, so an export keeps them.
LAYOUT_FLAGS = ("--use-mp-args-from-checkpoint-args", "--overlap-param-gather-with-optimizer-step")
_OTHER_FOLDERS = ("--non-persistent-global-ckpt-dir", "--non-persistent-local-ckpt-dir")
_TRACKER = "latest_checkpointed_iteration.txt"
# A folder counts as having no checkpoint only if it holds nothing but these, and empty folders.
_NO_CHECKPOINT = re.compile(
    r"(?!latest_).*\.(log|out|err|txt|md|sh|sbatch)|tensorboard.*|wandb|logs?|events\..*"
)
# These steps write no checkpoint, or only where their arguments say. "writing" stands for a redirect.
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
    """How much of the run's file system we can see."""

    cwd: Path | None = None  # the run's working folder, which only a captured command tells us
    blind: bool = False  # its paths may be those of a container
    has_run: bool = False  # we read its log, so it has saved whatever it saves
    skipped: tuple[str, ...] = ()  # the steps of its script that capture did not run


def checkpoint_of_file(path: Path, run: UserRun) -> Checkpoint | None:
    """Bridge writes its config only into a log or a checkpoint, so that too is of a run that has begun."""
    has_run = run.trainer == "bridge" or any(map(has_dump, read_lines(path)))
    gpus = run.gpus
    with suppress(InputError):  # `run` has the GPUs to tune for, which need not be the file's
        gpus = read_user_run(path, None, run.model.vocab_size).gpus
    return find_checkpoint(
        Arguments(run.arguments), run.trainer, _saving_config(run), gpus, View(has_run=has_run)
    )


def checkpoint_of_script(captured: Captured, run: UserRun, in_container: bool) -> Checkpoint | None:
    """It goes by the settings as the script parsed them, which include those that its own code sets."""
    values = captured.values
    if captured.trainer == "bridge":
        values = {**values["optimizer"], **values["dist"], **values["checkpoint"]}
        values |= {f"no_{name}": not values.get(name, True) for name in ("load_optim", "save_optim")}
    given = as_flags({name: str(value) for name, value in values.items()})
    skipped = tuple(step.command for step in captured.skipped)
    view = View(cwd=Path(captured.cwd), blind=in_container or bool(captured.srun_options), skipped=skipped)
    found = find_checkpoint(given, run.trainer, _saving_config(run), captured.gpus, view)
    redact = Redactor({**os.environ, **{k: v for k, v in captured.env.items() if v}}, captured.arguments)
    return found and found.but(folder=redact(found.folder, REDACTED), precision=run.precision)


def _saving_config(run: UserRun) -> Config:
    """Reading a Muon run turns the distributed optimizer on, and only its warning says that it was off."""
    turned_on = any("--use-distributed-optimizer, which batched Muon needs" in said for said in run.warnings)
    return run.config.but(use_distributed_optimizer=False) if turned_on else run.config


def find_checkpoint(
    given: Arguments, trainer: str, config: Config, gpus: int | None, view: View
) -> Checkpoint | None:
    """`config` and `gpus` are those of the user's run."""

    def found(flag: str, format: CheckpointFormat | None, weights_only: bool) -> Checkpoint:
        inspected, format = format is not None, format or _format_of_flags(given, config)
        if _is_untested(given, config, weights_only):
            format = "unknown"
        return Checkpoint(
            format=_WEIGHTS.get(format, format) if weights_only else format,
            trainer=trainer,
            folder=redact_argument(_value(given, flag)),
            inspected=inspected,
            config=config,
            gpus=gpus,
            optimizer=optimizer_of(given),
            precision=precision_of(given),
        )

    load, save, pretrained = (_value(given, flag) for flag in ("--load", "--save", "--pretrained-checkpoint"))
    # Bridge turns `finetune` on by itself when it starts from pretrained weights, and saves it so.
    finetunes = "--finetune" in given and not (trainer == "bridge" and pretrained)
    weights_only = finetunes or "--no-load-optim" in given
    if load in ("", save):  # the checkpoint is the run's own
        weights_only |= "--no-save-optim" in given

    if flag := next((flag for flag in _OTHER_FOLDERS if flag in given), None):
        return found(flag, None, weights_only)
    if view.has_run and save and not (load and weights_only):
        return found("--save", _format_on_disk(save, given, view), weights_only)
    if load and (view.has_run or not _has_none(load, view)):
        return found("--load", _format_on_disk(load, given, view), weights_only)
    # A script may add --load only once a step that we skipped has put a checkpoint where it saves.
    if save and not load and any(_may_fill(step, Path(save)) for step in view.skipped):
        return found("--save", None, weights_only)
    if pretrained:
        return found("--pretrained-checkpoint", _format_on_disk(pretrained, given, view), True)
    return None


def _value(given: Arguments, flag: str) -> str:
    """A flag whose variable expanded to nothing still stands for a folder that we do not know."""
    return (" ".join(given.values(flag) or ()) or "$UNKNOWN") if flag in given else ""


def _is_untested(given: Arguments, config: Config, weights_only: bool) -> bool:
    own_layout = any(flag in given for flag in (*LAYOUT_FLAGS, "--use-torch-fsdp2"))
    on_each_node = "--non-persistent-local-ckpt-dir" in given
    # The experts' own optimizer fails to load on a stage without experts, unless it is a distributed one.
    spread = config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size is not None
    odd_state = optimizer_of(given) != "adam" or (spread and not config.use_distributed_optimizer)
    return own_layout or on_each_node or (odd_state and not weights_only)


def _format_of_flags(given: Arguments, config: Config) -> CheckpointFormat:
    if "--auto-detect-ckpt-format" in given:
        return "unknown"
    name = _value(given, "--ckpt-format") or ("fsdp_dtensor" if config.use_megatron_fsdp else "torch_dist")
    if name == "torch_dist":
        by_bucket = config.use_distributed_optimizer and "--dist-ckpt-optim-fully-reshardable" not in given
        return "torch_dist" if by_bucket else "torch_dist reshardable"
    return "torch" if name == "torch" else "fsdp_dtensor" if name == "fsdp_dtensor" else "unknown"


def _visible(folder: str, view: View) -> Path | None:
    """The folder on this machine, unless the run may mean another by that name."""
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
    """Whether a missing folder is one that the run has yet to make, and not on a disk that we lack."""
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


def _format_on_disk(folder: str, given: Arguments, view: View) -> CheckpointFormat | None:
    """The format of the checkpoint that Megatron would pick, if its files tell. No pickle is loaded."""
    path = _visible(folder, view)
    if path is None or any(_may_fill(step, path) for step in view.skipped):
        return None
    with suppress(OSError, ValueError):
        if (path / "non_persistent").exists():
            return None
        step = ""
        if (path / _TRACKER).is_file():  # Bridge also takes the folder of one iteration
            step = _value(given, "--ckpt-step") or (path / _TRACKER).read_text()[:40].strip()
            path /= "release" if step == "release" else f"iter_{int(step):07}"
        format = _format_of_files(path, given)
        return _WEIGHTS.get(format, format) if format and step == "release" else format
    return None


def _format_of_files(path: Path, given: Arguments) -> CheckpointFormat | None:
    names = {entry.name for entry in path.iterdir()}
    if any(name.startswith("mp_rank_") for name in names):
        return "torch"
    if "metadata.json" not in names:  # PyTorch's own format has only an index, whichever FSDP wrote it
        if ".metadata" not in names:
            return None
        return "fsdp_dtensor" if _value(given, "--ckpt-format") == "fsdp_dtensor" else "unknown"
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
        return "torch_dist weights" if "common.pt" not in names or "--no-save-optim" in given else None
