"""The manual's examples run, its links lead somewhere, and stored models still open."""

import json
import re

import pytest
from conftest import ROOT

from icd_hier import load_coder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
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


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/stored/*/")), ids=lambda folder: folder.name)
def test_a_model_stored_by_a_release_codes_as_it_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    coded = load_coder(folder / "model").code(expected["text"], top=2)
    assert {entry["code"]: entry["probability"] for entry in coded} == pytest.approx(expected["codes"], abs=1e-4)
