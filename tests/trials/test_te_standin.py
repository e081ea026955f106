import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_te_standin

from autotune.trials.standins import te
from autotune.trials.standins.te.autotune_te_guard import is_bare

pytestmark = pytest.mark.megatron
needs_bare = pytest.mark.skipif(not is_bare(), reason="needs Transformer Engine without its libraries")
CASES = Path(__file__).parents[1] / "helpers/te_standin_cases.py"


def python(*arguments, **env):
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | env)


def run_cases(device):
    process = python(CASES, device)
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def on_cpu():
    return run_cases("cpu")


def add_distribution(folder, name, version, pure):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "WHEEL").write_text(f"Root-Is-Purelib: {pure}\n")


@needs_te_standin
def test_outputs_and_gradients_are_pytorch_s_to_bf16_s_rounding(on_cpu):
    assert {name: error for name, error in on_cpu["errors"].items() if not error < 0.01} == {}


@needs_te_standin
def test_fp8_rounds_to_eight_bits(on_cpu):
    assert all(0.02 < error < 0.1 for error in on_cpu["fp8"].values()), on_cpu["fp8"]


@needs_te_standin
def test_offload_moves_each_layer_s_input_to_the_host_and_back(on_cpu):
    plain, offloaded = on_cpu["offload"]
    assert (plain["host bytes"], offloaded["host bytes"]) == (0, 4 * 4096 * 64 * 2)
    assert offloaded["grad"] == plain["grad"] > 0


@needs_te_standin
def test_a_kernel_without_a_stand_in_fails_by_name(on_cpu):
    assert "`relu`" in on_cpu["refusal"]


@needs_te_standin
def test_the_same_layers_run_on_meta_tensors(on_cpu):
    traced = run_cases("meta")
    assert [one["host bytes"] for one in traced["offload"]] == [
        one["host bytes"] for one in on_cpu["offload"]
    ]


@needs_bare
def test_megatron_imports_beside_the_bare_package():
    process = python("-c", "import megatron.core.optimizer as o; print(o.Adam.__module__)")
    assert process.stdout.startswith("torch.optim"), process.stderr[-2000:]


def beside_the_guard(folder, code, *, install):
    """Runs the code in a Python whose only packages are our guard and that kind of Transformer Engine."""
    site = folder / "site-packages"
    site.mkdir()
    for file in Path(te.__file__).parent.glob("autotune_te_guard.*"):
        shutil.copy(file, site)
    if install != "none":
        (site / "transformer_engine").mkdir()
        (site / "transformer_engine" / "__init__.py").write_text("print('loaded')")
        add_distribution(site, "transformer_engine", "2.12.0", pure=install != "source build")
    if install == "wheel":
        add_distribution(site, "transformer_engine_cu13", "2.12.0", pure=False)
    start = "import site, sys; before = [*sys.meta_path, *sys.path_hooks]; site.addsitedir(sys.argv[1])"
    process = python("-S", "-c", f"{start}\n{code}", site)
    assert not process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("install", "seen"), [("wheel", "loaded\n"), ("source build", "loaded\n"), ("bare", ""), ("none", "")]
)
def test_a_program_that_looks_before_it_imports_sees_only_a_real_install(tmp_path, install, seen):
    """peft imports Transformer Engine, with no `try`, wherever `find_spec` finds it."""
    code = (
        "from importlib.util import find_spec\nif find_spec('transformer_engine'): import transformer_engine"
    )
    assert beside_the_guard(tmp_path, code, install=install) == seen


def test_the_bare_package_stays_absent_when_python_s_caches_are_cleared(tmp_path):
    code = (
        "sys.path_importer_cache.clear()\n"
        "try: import transformer_engine.pytorch\n"
        "except ModuleNotFoundError as error: print(error.name, 'transformer_engine' in sys.modules)"
    )
    assert beside_the_guard(tmp_path, code, install="bare") == "transformer_engine False\n"


def test_without_transformer_engine_the_guard_adds_no_import_hook(tmp_path):
    code = "print(before == [*sys.meta_path, *sys.path_hooks], 'autotune_te_guard' in sys.modules)"
    assert beside_the_guard(tmp_path, code, install="none") == "True True\n"


def test_another_release_is_refused_by_its_version(tmp_path, monkeypatch):
    add_distribution(tmp_path, "transformer_engine", "2.12.0+abc", pure=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert "not 2.12.0+abc" in te.why_unavailable()


def test_it_imports_only_what_a_training_container_has():
    allowed = {*sys.stdlib_module_names, "torch", "transformer_engine"}
    folder = Path(te.__file__).parent
    for path in (*folder.glob("*.py"), folder.parent / "gpu.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed, path
            elif isinstance(node, ast.ImportFrom):
                is_ours = node.level == 1 or ast.unparse(node) == "from .. import gpu"
                assert is_ours or node.module.split(".")[0] in allowed, path
