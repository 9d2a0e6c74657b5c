"""The shape of the project: exports, layers and packaging."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from conftest import ROOT

from icd_hier.bench.suite import BENCHMARKS
from icd_hier.models.registry import registry
from icd_hier.runs.source import dependencies, imported_modules

LAYERS = [
    "core",
    "icd",
    "data",
    "evaluation",
    "training",
    "evidence",
    "models",
    "audit",
    "runs",
    "reporting",
    "bench",
    "app",
]
STAGES = ["read", "retrieve", "rank", "rules"]


def modules(root):
    files = (root / "icd_hier").rglob("*.py")
    return {file.relative_to(root): file.read_text() for file in files if file.name != "_modidx.py"}


def test_the_package_is_exactly_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert modules(tmp_path) == modules(ROOT), "Run `make export`, and delete any module that has no notebook."


def test_each_library_notebook_exports_a_module_of_its_own():
    notebooks = [path for layer in LAYERS for path in (ROOT / "nbs" / layer).rglob("*.ipynb")]
    notebooks = [path for path in notebooks if ".ipynb_checkpoints" not in path.parts]
    targets = [re.search(r"#\| default_exp ([\w.]+)", path.read_text())[1] for path in notebooks]
    assert len(set(targets)) == len(targets) > len(LAYERS)
    assert not [
        path.name
        for path, target in zip(notebooks, targets, strict=True)
        if target != "__init__" and tuple(target.split(".")[:-1]) != path.relative_to(ROOT / "nbs").parts[:-1]
    ]


def imports_between_folders():
    """Each pair of a folder and a module that it imports, as names below `icd_hier`."""
    return {
        (path.parts[1:-1], tuple(name.split(".")[1:]))
        for path, source in modules(ROOT).items()
        if len(path.parts) > 2
        for name in imported_modules(ast.parse(source), ".".join(path.parts[:-1]))
    }


def test_each_folder_imports_only_from_those_before_it():
    imports = {(folder[0], module[0]) for folder, module in imports_between_folders()}
    assert ("models", "training") in imports
    assert not [(user, used) for user, used in imports if LAYERS.index(used) > LAYERS.index(user)]


def test_each_stage_of_the_coder_imports_only_from_those_before_it():
    imports = {
        (folder[1], module[1])
        for folder, module in imports_between_folders()
        if folder[0] == module[0] == "evidence" and folder[-1] in STAGES
    }
    assert ("rules", "rank") in imports and {stage for stage, _ in imports} == set(STAGES)
    assert not [(user, used) for user, used in imports if used not in STAGES[: STAGES.index(user) + 1]]


def test_every_import_names_a_module_so_that_runs_can_hash_it():
    assert not [
        module
        for _, module in imports_between_folders()
        if not ROOT.joinpath("icd_hier", *module).with_suffix(".py").is_file()
    ]


def test_training_and_benchmarks_need_no_notebook_or_plotting_tools():
    sources = dependencies(
        ["icd_hier.app.train", "icd_hier.runs.worker", *(model.module for model in registry().values())]
    )
    sources |= dependencies(
        f"icd_hier.bench.{place.split('.')[0]}" for place, _ in BENCHMARKS.values() if "scale" not in place
    )
    tools = r"(import|from) (papermill|IPython|jupyter|nbformat|nbdev|fastcore|matplotlib|seaborn)"
    assert not [module for module, source in sources.items() if re.search(tools, source)]


def test_the_wheel_holds_the_settings_the_resources_and_the_studies(tmp_path, icd_hier):
    source = tmp_path / "source"
    for folder in ["icd_hier", "nbs", "resources"]:
        shutil.copytree(ROOT / folder, source / folder)
    for file in ["setup.py", "settings.ini", "pyproject.toml", "README.md"]:
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        held = set(wheel.namelist())
    wanted = {f"icd_hier/{path.relative_to(source)}" for path in (source / "resources").rglob("*") if path.is_file()}
    assert "icd_hier/resources/rules/rules.tsv" in wanted and not wanted - held
    assert not set(map(str, modules(source))) - held
    assert sum(path.stat().st_size for path in (source / "resources").rglob("*")) < 10e6
    probe = "from icd_hier.app.reproduce import studies; from icd_hier.core.settings import Profile; Profile.load(); print(*studies())"
    found = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path / "site", text=True).split()
    assert found == [
        str(tmp_path / "site/icd_hier/nbs/studies" / path.name) for path in sorted(ROOT.glob("nbs/studies/*.ipynb"))
    ]
    assert "E11.9" in icd_hier("code", ROOT / "examples/note.txt", PYTHONPATH=str(tmp_path / "site")).stdout
    icd_hier("reproduce", "--profile", "test", "--only", "data", "--out", "out", PYTHONPATH=str(tmp_path / "site"))
    assert (tmp_path / "out/thesis_figure_3.png").exists()
