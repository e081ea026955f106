"""The trainers' own override code, cut from their published wheels, runs on our exports.

The trainers cannot be imported without a GPU stack, so only the functions that apply and overwrite settings
run, on real Megatron-Core configs. docs/exporting.md says how to fetch the wheels.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import logging
import os
import sys
import types
import typing
import zipfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from export_cases import HELD, JOBS, best_of, sample, sourced

from autotune.knobs.config import KNOBS, Config
from autotune.knobs.experts import ExpertKnobs
from autotune.knobs.split import normal_layout
from autotune.trainers.export import export
from autotune.trainers.registry import TARGETS
from autotune.trainers.values.flags import TORCH_DTYPES

WHEELS = os.environ.get("TRAINER_WHEELS")
pytestmark = [
    pytest.mark.megatron,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not WHEELS, reason="set TRAINER_WHEELS to a folder with the trainers' wheels"),
]


class Anything:
    """Stands in for the base classes and helpers that have no say in a setting."""

    def __init__(self, *args, **kwargs):
        pass

    def connect(self, model):
        pass


def source(wheel, path):
    with zipfile.ZipFile(Path(WHEELS) / f"{wheel}-py3-none-any.whl") as archive:
        return ast.parse(archive.read(path))


def excerpt(scope, wheel, path, *names):
    """Defines the named functions, classes and `Class.method`s in `scope`; with no names, all."""
    body = [ast.ImportFrom("__future__", [ast.alias("annotations")], 0)]
    for node in source(wheel, path).body:
        name = getattr(node, "name", None)
        if methods := [n.partition(".")[2] for n in names if n.startswith(f"{name}.")]:
            node.bases = [ast.Name("Anything", ast.Load())]
            node.body = [method for method in node.body if getattr(method, "name", None) in methods]
            for method in node.body:
                method.decorator_list = []
        whole = not names and (name or isinstance(node, ast.Assign | ast.AnnAssign))
        if methods or whole or name in names:
            body.append(node)
    exec(compile(ast.fix_missing_locations(ast.Module(body, [])), path, "exec"), vars(scope))


def parameters(wheel, path, class_name):
    (found,) = (node for node in source(wheel, path).body if getattr(node, "name", "") == class_name)
    (init,) = (node for node in found.body if getattr(node, "name", "") == "__init__")
    return {argument.arg for argument in init.args.args}


@pytest.fixture
def scope(monkeypatch):
    """One module for the excerpts, holding what they import. `answer_as` gives it more names."""
    if not find_spec("megatron.training"):
        pytest.skip("needs the megatron-core releases for Python 3.12")
    import omegaconf
    import torch
    from megatron.core import ModelParallelConfig
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    module = types.ModuleType("nemo.excerpts")
    classes = (
        ModelParallelConfig,
        DistributedDataParallelConfig,
        OptimizerConfig,
        TransformerConfig,
        Anything,
    )
    vars(module).update({c.__name__: c for c in classes} | vars(omegaconf) | vars(dataclasses))
    vars(module).update(__name__="nemo.excerpts", HAVE_TE=True, TypeVar=typing.TypeVar, cast=typing.cast)
    vars(module).update(torch=torch, logging=logging, os=os, Path=Path, dataclasses=dataclasses)

    def answer_as(*names):
        for name in names:
            parts = name.split(".")
            for end in range(len(parts), 0, -1):
                if ".".join(parts[:end]) not in sys.modules:
                    monkeypatch.setitem(sys.modules, ".".join(parts[:end]), module)

    module.answer_as = answer_as
    answer_as("nemo.excerpts")
    monkeypatch.setattr(os, "environ", {})
    return module


def with_held(name, target):
    supported = [c for c in HELD if all(TARGETS[target].supports(KNOBS[knob]) for knob in c.changes())]
    return [*sample(name, target, size=4), *(supported if name == "llama" else ())]


def hostile_configs(scope, num_layers=32):
    """A recipe that starts from the wrong value wherever it can."""
    model = scope.TransformerConfig(num_layers=num_layers, hidden_size=64, num_attention_heads=8)
    vars(model).update(recompute_granularity="full", recompute_method="block", recompute_num_layers=7)
    vars(model).update(
        cpu_offloading=True, cpu_offloading_num_layers=3, context_parallel_size=2, seq_length=1
    )
    on = dict.fromkeys(("overlap_param_gather", "use_distributed_optimizer"), True)
    ddp = scope.DistributedDataParallelConfig(overlap_grad_reduce=True, average_in_collective=True, **on)
    return model, ddp, scope.OptimizerConfig(**on)


def assert_effective(job, config, micro_batch_size, holders, absent=()):
    """Every copy of every knob holds the tuned value, once Megatron's DDP has filled in its bucket size."""
    replicas = config.data_parallel_size(job) * config.context_parallel_size
    wanted = vars(config) | {"bucket_size": config.bucket_size or max(40_000_000, 1_000_000 * replicas)}
    for name, knob in KNOBS.items():
        for holder in knob.holders:
            if (holder, name) in absent or (knob.held and name not in config.held):  # the recipe's own stays
                continue
            if name in ExpertKnobs.__dataclass_fields__ and job.model.moe is None:  # nothing reads it
                continue
            value = getattr(holders[holder], name)
            if name.endswith("_dtype"):
                value = next(short for short, dtype in TORCH_DTYPES.items() if dtype == str(value))
            if name in ("offload_modules", "cuda_graph_modules"):
                value = tuple(value or ()) or None
            if name == "pipeline_model_parallel_layout" and value is not None:
                value = normal_layout(getattr(value, "input_data", value))
            if name == "attention_backend":
                value = value.name
            if name == "hierarchical_context_parallel_sizes":
                value = tuple(value)
            if name == "bucket_size":
                value = value or max(40_000_000, 1_000_000 * replicas)
            if name == "recompute_modules":
                value = tuple(value) if config.recompute_granularity == "selective" else None
            assert value == wanted[name], f"{holder}.{name} of {config}"
    assert holders["transformer"].cpu_offloading == (config.cpu_offloading_num_layers > 0)
    assert micro_batch_size == config.micro_batch_size


@pytest.mark.parametrize("name", ["esm", "llama", "muon"])
def test_bridge_ends_up_with_the_tuned_values(scope, name, tmp_path, caplog, monkeypatch):
    """Megatron-Bridge#5365 and #2992: `runtime_config_update` overwrites nothing that was tuned."""
    from megatron.training.config import (
        CheckpointConfig,
        DistributedInitConfig,
        RNGConfig,
        TrainingConfig,
        instantiate_utils,
    )

    wheel, root = "megatron_bridge-0.8.0", "megatron/bridge/training/"
    vars(scope).update(Enum=enum.Enum, functools=functools, inspect=inspect, warn_rank_0=logging.warning)
    vars(scope).update(instantiate=instantiate_utils.instantiate, _EMERGING_OPTIMIZERS={"muon"})
    # Bridge puts its own check of which `_target_` may be built into Megatron's module.
    monkeypatch.setattr(instantiate_utils, "_resolve_target", instantiate_utils._resolve_target)
    exec(
        compile(source(wheel, "megatron/bridge/utils/instantiate_utils.py"), "instantiate_utils", "exec"), {}
    )
    excerpt(scope, wheel, root + "utils/omegaconf_utils.py")
    excerpt(scope, wheel, root + "utils/optimizer_utils.py")
    excerpt(scope, wheel, root + "mixed_precision.py")
    excerpt(scope, wheel, root + "comm_overlap.py", "_CommOverlapConfig", "CommOverlapConfig")
    sync = "_validate_and_sync_distributed_optimizer_settings"
    excerpt(scope, wheel, root + "config.py", "runtime_config_update", "apply_environment_variables", sync)
    excerpt(scope, wheel, "megatron/bridge/utils/activation_map.py", "str_to_dtype")
    vars(scope).update(_is_hf_config=lambda value: False, apply_ncclep_one_gpu_per_rank=lambda cfg: None)
    vars(scope).update(callable_to_str=lambda function: None)
    scope.DTYPE_MAP = {str(dtype): dtype for dtype in (scope.torch.float32, scope.torch.bfloat16)}
    scope.TransformerConfig, CoreTransformerConfig = Anything, scope.TransformerConfig
    bridge = ("training.mixed_precision", "training.comm_overlap", "models.transformer_config")
    scope.answer_as(
        *(f"megatron.bridge.{m}" for m in (*bridge, "utils.instantiate_utils", "utils.activation_map"))
    )
    job = JOBS[name]

    @dataclasses.dataclass
    class Recipe:
        model: object
        ddp: object
        optimizer: object
        mixed_precision: object
        comm_overlap: object
        train: object = dataclasses.field(default_factory=TrainingConfig)
        dataset: object = dataclasses.field(
            default_factory=lambda: dataclasses.make_dataclass("D", ["seq_length", "create_attention_mask"])(
                1, False
            )
        )
        dist: object = dataclasses.field(default_factory=DistributedInitConfig)
        rng: object = dataclasses.field(default_factory=RNGConfig)
        checkpoint: object = dataclasses.field(default_factory=CheckpointConfig)
        env_vars: dict = dataclasses.field(default_factory=dict)

        def set_data_parallel_size(self):
            self.comm_overlap.data_parallel_size = config.data_parallel_size(job)

        def _disable_native_energon_packing_moe_overlap(self):
            pass

        def validate(self):
            getattr(scope, sync)(self)

    core = SimpleNamespace(**vars(scope) | {"TransformerConfig": CoreTransformerConfig})
    for index, config in enumerate(with_held(name, "bridge")):
        # Base recipes hold a preset's name and no overlap object; tuned ones hold objects.
        objects = scope.bf16_mixed(), scope.CommOverlapConfig(tp_comm_overlap=True, overlap_grad_reduce=True)
        recipe = Recipe(*hostile_configs(core), *(objects if index % 2 else ("bf16_mixed", None)))
        recipe.optimizer.use_layer_wise_param_layout = False
        (tmp_path / "bridge.yaml").write_text(export(best_of(job, config), "bridge").text)
        os.environ.clear()
        caplog.clear()

        scope.process_config_with_overrides(recipe, config_filepath=tmp_path / "bridge.yaml")
        scope.runtime_config_update(recipe)

        assert not [
            r.message for r in caplog.records if r.levelno >= logging.WARNING and "default" not in r.message
        ]
        holders = {"transformer": recipe.model, "ddp": recipe.ddp, "optimizer": recipe.optimizer}
        layer_wise = [(holder, "use_distributed_optimizer") for holder in holders if name == "muon"]
        assert_effective(job, config, recipe.train.micro_batch_size, holders, layer_wise)
        assert recipe.optimizer.use_layer_wise_distributed_optimizer == (name == "muon")
        assert recipe.model.params_dtype == recipe.model.pipeline_dtype == scope.torch.bfloat16
        assert (recipe.train.global_batch_size, recipe.dataset.seq_length) == (
            job.global_batch_size,
            job.seq_length,
        )
        assert os.environ == config.env(job)


class RunConfig(SimpleNamespace):
    """Like `nemo_run.Config`: a callable and the arguments to call it with later."""

    def __init__(self, target, **arguments):
        super().__init__(**arguments, __fn_or_cls__=target)

    def arguments(self):
        return {name: value for name, value in vars(self).items() if name != "__fn_or_cls__"}

    def build(self):
        return self.__fn_or_cls__(**self.arguments())


@pytest.mark.parametrize("name", ["esm", "llama"])
def test_nemo2_ends_up_with_the_tuned_values(scope, name):
    """bionemo-framework#520: the precision plugin and the overlap callback overwrite no tuned value."""
    wheel, root = "nemo_toolkit-2.7.3", "nemo/lightning/"
    strategy_file = root + "pytorch/strategies/megatron_strategy.py"
    vars(scope).update(Callback=Anything, Config=RunConfig, _strategy_lib=scope)
    precision = ("DtypeConfig", "MegatronMixedPrecision.__init__", "update_config_with_dtype_overrides")
    excerpt(scope, wheel, root + "pytorch/plugins/mixed_precision.py", *precision)
    excerpt(scope, wheel, root + "pytorch/callbacks/megatron_comm_overlap.py")
    excerpt(scope, wheel, root + "_strategy_lib.py", "set_model_parallel_attributes")
    excerpt(scope, wheel, strategy_file, "MegatronStrategy.connect")
    scope.MegatronCommOverlapCallback._check_num_cuda_device_max_connections = lambda self: None
    plugins = "nemo.lightning.pytorch.plugins.mixed_precision"
    scope.answer_as(
        "nemo_run", "nemo.utils", plugins, "nemo.lightning.pytorch.callbacks.megatron_comm_overlap"
    )
    strategy_takes = parameters(wheel, strategy_file, "MegatronStrategy")
    data_takes = parameters(wheel, "nemo/collections/llm/gpt/data/pre_training.py", "PreTrainingDataModule")
    job = JOBS[name]

    for index, config in enumerate(with_held(name, "nemo2")):
        model_config, ddp, optimizer = hostile_configs(scope, job.model.num_layers)
        ddp = RunConfig(
            type(ddp), overlap_grad_reduce=True, overlap_param_gather=True, average_in_collective=True
        )
        trainer = SimpleNamespace(
            strategy=RunConfig(None, ddp=ddp if index % 2 else "megatron"),
            plugins=RunConfig(scope.MegatronMixedPrecision, precision="bf16-mixed", grad_reduce_in_fp32=True),
            callbacks=[RunConfig(scope.MegatronCommOverlapCallback, tp_comm_overlap=True)]
            if index % 2
            else None,
        )
        optim = SimpleNamespace(config=optimizer)
        model = SimpleNamespace(config=model_config, optim=optim, configure_model=None)
        known = set(vars(model_config))
        overrides = {}
        exec(export(best_of(job, config), "nemo2").text, overrides)
        recipe = overrides["apply"](
            SimpleNamespace(trainer=trainer, model=model, optim=optim, data=RunConfig(None))
        )

        sizes = trainer.strategy.arguments()
        assert sizes.keys() <= strategy_takes and recipe.data.arguments().keys() <= data_takes
        assert set(vars(model_config)) == known
        strategy = scope.MegatronStrategy()
        sizes["pipeline_dtype"] = scope.torch.bfloat16  # the strategy takes it from the precision plugin
        vars(strategy).update(ddp_config=sizes.pop("ddp").build(), parallelism=SimpleNamespace(**sizes))
        vars(strategy).update(pipeline_dtype=None, timers=None, _setup_optimizers=True)
        strategy._precision_plugin = trainer.plugins.build()
        scope.AppState = functools.partial(SimpleNamespace, data_parallel_size=config.data_parallel_size(job))
        strategy.connect(model)
        (callback,) = trainer.callbacks
        callback.build().setup(SimpleNamespace(strategy=strategy, model=model), model, "fit")

        holders = {"transformer": model.config, "ddp": strategy.ddp_config, "optimizer": optim.config}
        assert_effective(job, config, recipe.data.micro_batch_size, holders)
        assert overrides["ENV"] == config.env(job)


def test_nemo1_ends_up_with_the_tuned_values(scope, caplog):
    from megatron.core.transformer.enums import AttnBackend

    wheel, root = "nemo_toolkit-2.3.3", "nemo/collections/nlp/models/language_modeling/"
    builders = ("MegatronBaseModel.build_transformer_config", "MegatronBaseModel.build_model_parallel_config")
    excerpt(scope, wheel, root + "megatron_base_model.py", *builders)
    excerpt(scope, wheel, root + "megatron_gpt_model.py", "MegatronGPTModel.setup_mcore_distributed_parallel")
    vars(scope).update(
        AttnBackend=AttnBackend, init_method_normal=Anything, scaled_init_method_normal=Anything
    )
    vars(scope).update(activation_to_func=lambda *args, **kwargs: scope.torch.nn.functional.gelu)
    vars(scope).update(get_model_config=lambda chunk: None, McoreDDP=lambda config, ddp, *a, **k: ddp)
    caplog.set_level(logging.ERROR)  # it warns about each field that a config leaves out
    job, bf16 = JOBS["llama"], scope.torch.bfloat16
    base = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "bias_activation_fusion": False}
    base |= {
        "activations_checkpoint_granularity": "full",
        "cpu_offloading": True,
        "optim": {"name": "fused_adam"},
    }

    for config in with_held("llama", "nemo1"):
        overrides = scope.OmegaConf.create(export(best_of(job, config), "nemo1").text)
        model = type("Model", (scope.MegatronGPTModel, scope.MegatronBaseModel), {})()
        model.cfg = scope.OmegaConf.merge({"model": base}, overrides).model
        model.with_distributed_adam = model.use_mcore_dist_optim = (
            model.cfg.optim.name == "mcore_distributed_optim"
        )
        vars(model).update(torch_dtype=bf16, params_dtype=bf16, autocast_dtype=bf16, megatron_timers=None)
        vars(model).update(trainer=overrides.trainer, model=["chunk"])
        model.setup_mcore_distributed_parallel()

        holders = {"transformer": model.build_transformer_config(), "ddp": model.model[0]}
        absent = [("optimizer", name) for name in KNOBS]
        assert_effective(job, config, model.cfg.micro_batch_size, holders, absent)


def test_bionemo_derives_the_jobs_global_batch():
    scope = types.ModuleType("bionemo_excerpt")
    excerpt(scope, "bionemo_llm-2.4.5", "bionemo/llm/utils/datamodule_utils.py", "infer_global_batch_size")
    job = JOBS["esm"].but(gpus=32)
    for tp, pp, mbs in ((1, 1, 1), (2, 1, 4), (4, 2, 8), (8, 4, 2)):
        config = Config(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, micro_batch_size=mbs)
        words, _ = sourced(export(best_of(job, config), "bionemo").text, "TRAIN_ESM2_ARGS")
        names = ("micro-batch-size", "num-nodes", "num-gpus", "accumulate-grad-batches")
        names += ("tensor-model-parallel-size", "pipeline-model-parallel-size")
        given = [int(words[words.index(f"--{name}") + 1]) for name in names]
        assert scope.infer_global_batch_size(*given) == job.global_batch_size
