"""The shape of the project: exports, layers and packaging."""

import ast
import json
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

FOLDERS = """core icd data evaluation training kernels
evidence/read evidence/retrieve evidence/rank evidence/rules evidence evidence/learn
models/baselines models/pretrained models/seq2seq models/classifier models/word models/bert models
audit runs experiments reporting bench app cli""".split()
NOTEBOOKS = [path for folder in FOLDERS for path in sorted((ROOT / "nbs" / folder).glob("*.ipynb"))]


def modules(root):
    files = (root / "icd_hier").rglob("*.py")
    return {file.relative_to(root): file.read_text() for file in files if file.name != "_modidx.py"}


def test_the_package_is_exactly_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert modules(tmp_path) == modules(ROOT), "Run `make export`, and delete any module that has no notebook."


def module_of(notebook):
    return "icd_hier." + re.search(r"#\| default_exp ([\w.]+)", notebook.read_text())[1]


def code_of(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def test_each_library_notebook_is_named_after_its_module_and_has_a_number_of_its_own():
    every = {path for path in (ROOT / "nbs").glob("*/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts}
    assert every - set(NOTEBOOKS) == {*ROOT.glob("nbs/studies/*.ipynb"), *ROOT.glob("nbs/tutorials/*.ipynb")}
    numbers = [(path.parent, re.match(r"\d\d(?=_)", path.name)[0]) for path in every]
    assert len(set(numbers)) == len(numbers)
    named = {
        path: ".".join(["icd_hier", *path.parent.relative_to(ROOT / "nbs").parts, path.stem[3:]]) for path in NOTEBOOKS
    }
    assert [module_of(path) for path in NOTEBOOKS if module_of(path) != named[path]] == ["icd_hier.__init__"]


def test_no_notebook_imports_a_later_one():
    """Each import must also name a module, and not a folder, so that a run can hash it."""
    read, early, count = set(), [], 0
    for notebook in NOTEBOOKS:
        imported = imported_modules(ast.parse(code_of(notebook)), "icd_hier")
        read.add(module_of(notebook))
        early += [(notebook.name, module) for module in imported - read]
        count += len(imported)
    assert count > len(NOTEBOOKS) and not early


def test_reporting_starts_no_training():
    drawing = dependencies(module_of(path) for path in NOTEBOOKS if path.parent.name == "reporting")
    assert "icd_hier.reporting.exhibits" in drawing
    assert not {"icd_hier.runs.placement", "icd_hier.runs.worker"} & drawing.keys()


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
