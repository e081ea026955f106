import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RECORDS = ["trials", "errors", "units", "files", "redaction", "schema", "models", "job", "knobs", "records"]
LAYERS = [
    *RECORDS,
    "predictor",
    "error_model",
    "space",
    "projection",
    "cluster",
    "trainers",
    "sandbox",
    "launch",
    "logs",
    "capture",
    "options",
    "storage",
]
LAYERS += [
    "search",
    "run_source",
    "request",
    "planning",
    "calibration",
    "report",
    "study",
    "selftest",
    "api",
    "cli",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "autotune" and len(name) > 1)


def test_each_part_imports_only_from_those_before_it():
    for path in (ROOT / "autotune").rglob("*.py"):
        part = path.relative_to(ROOT / "autotune").parts[0].removesuffix(".py")
        if not part.startswith("__"):
            allowed = set(LAYERS[: LAYERS.index(part) + 1])
            assert set(imported(path)) <= allowed, path


def modules():
    found = {}
    for package, folder in (("autotune", "autotune"), ("autotune.trials", "trials")):
        for path in (ROOT / folder).rglob("*.py"):
            found[".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])] = path
    return found


def imports_at_run_time(node):
    """Yields the imports inside functions too, but not those that are only for the type checker."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imports_at_run_time(child)


def test_no_imports_form_a_circle():
    paths, graph = modules(), {}
    for module, path in paths.items():
        graph[module] = set()
        for node in imports_at_run_time(ast.parse(path.read_text())):
            base = ""
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                name = f"{base}.{alias.name}".strip(".")
                meanings = (name, f"{name}.__init__", base, f"{base}.__init__")
                graph[module].update([meaning for meaning in meanings if meaning in paths][:1])
    assert "autotune.trials.hooks" in graph["autotune.trials.script.capture"]
    TopologicalSorter(graph).prepare()  # It raises CycleError, with the circle.


def test_trials_import_only_what_a_training_environment_has():
    theirs = {"torch", "numpy", "megatron", "transformer_engine", "autotune_trials", *sys.stdlib_module_names}
    theirs |= {"esm2_data", "esm2_batch"}  # An export puts these beside the script that imports them.
    for path in (ROOT / "trials").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= theirs, path
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] in theirs, path


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_a_benchmark_finds_what_it_imports(name):
    assert Path(import_module(name).__file__).parent == ROOT / "benchmarks"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_manual_s_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")):
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / (link or page.name)
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors(target), (page.name, link, anchor)


def test_a_wheel_holds_every_file_of_the_source():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", "*.pth", *setuptools["package-data"]["*"]]
    for package, folder in setuptools["package-dir"].items():
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                name = ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
                assert name in setuptools["packages"], path
                assert any(path.match(pattern) for pattern in patterns), path
