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


def modules(root):
    files = (root / "icd_hier").rglob("*.py")
    return {file.relative_to(root): file.read_text() for file in files if file.name != "_modidx.py"}


def test_the_package_is_exactly_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert modules(tmp_path) == modules(ROOT), "Run `make export`, and delete any module that has no notebook."


def test_each_library_notebook_exports_a_module_of_its_own():
    notebooks = [path for layer in LAYERS for path in (ROOT / "nbs" / layer).glob("*.ipynb")]
    targets = [re.search(r"#\| default_exp ([\w.]+)", path.read_text())[1] for path in notebooks]
    assert len(set(targets)) == len(targets) > len(LAYERS)


def test_each_folder_imports_only_from_those_before_it():
    imports = {
        (path.parts[1], name.split(".")[1])
        for path, source in modules(ROOT).items()
        if len(path.parts) == 3
        for name in imported_modules(ast.parse(source), ".".join(path.parts[:2]))
    }
    assert ("models", "training") in imports
    assert not [(user, used) for user, used in imports if LAYERS.index(used) > LAYERS.index(user)]


def test_training_and_benchmarks_need_no_notebook_or_plotting_tools():
    sources = dependencies(
        ["icd_hier.app.train", "icd_hier.runs.worker", *(model.module for model in registry().values())]
    )
    sources |= dependencies(
        f"icd_hier.bench.{place.split('.')[0]}" for place, _ in BENCHMARKS.values() if "scale" not in place
    )
    tools = r"(import|from) (papermill|IPython|jupyter|nbformat|nbdev|fastcore|matplotlib|seaborn)"
    assert not [module for module, source in sources.items() if re.search(tools, source)]


def test_the_wheel_holds_the_settings_and_the_studies(tmp_path, icd_hier):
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
    probe = "from icd_hier.app.reproduce import studies; from icd_hier.core.settings import Profile; Profile.load(); print(*studies())"
    found = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path / "site", text=True).split()
    assert found == [
        str(tmp_path / "site/icd_hier/nbs/studies" / path.name) for path in sorted(ROOT.glob("nbs/studies/*.ipynb"))
    ]
    assert "J18.9" in icd_hier("code", ROOT / "examples/note.txt", PYTHONPATH=str(tmp_path / "site")).stdout
    icd_hier("reproduce", "--profile", "test", "--only", "data", "--out", "out", PYTHONPATH=str(tmp_path / "site"))
    assert (tmp_path / "out/thesis_figure_3.png").exists()
