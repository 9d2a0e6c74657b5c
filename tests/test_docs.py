"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
import subprocess

from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_commands_run(icd_hier):
    readme = PAGES[0].read_text()
    shutil.copytree(ROOT / "examples", icd_hier.folder / "examples")
    commands = re.findall(r"^\.venv/bin/icd-hier ([^#\n]*)", readme, re.MULTILINE)
    assert len(commands) > 1 and all(icd_hier(*command.split()).stdout for command in commands)
    # What these start is too slow to run twice: tests/test_reproduce.py runs it at toy size.
    for command in re.findall(r"^make [^#\n]*", readme, re.MULTILINE):
        subprocess.run([*command.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_the_python_examples_run(monkeypatch, tmp_path):
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    examples = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    assert examples
    for example in examples:
        exec(example, {})


def test_every_link_leads_to_a_file():
    links = [
        (page, link)
        for page in [*PAGES, *ROOT.glob("nbs/**/*.ipynb")]
        for link in re.findall(r"\]\(([\w./-]+[./][\w/-]*)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert links and not [
        (page.name, link)
        for page, link in links
        if ".ipynb_checkpoints" not in page.parts and not (page.parent / link).exists()
    ]


def test_the_table_of_guidelines_names_every_rule_that_cites_one():
    page = (ROOT / "docs/guidelines.md").read_text()
    rules = [line.split("\t") for line in (ROOT / "resources/rules/rules.tsv").read_text().splitlines()]
    cited = [name for name, section, *_ in (rule for rule in rules if len(rule) > 1) if section.startswith("I")]
    assert len(cited) > 40 and not [name for name in cited if f"`{name}`" not in page]
