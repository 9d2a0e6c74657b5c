"""What a release has stored opens in every later one. Add samples; never change these."""

import json
import shutil

import pytest
from conftest import ROOT

from icd_hier import audit_corpus, load_coder, load_corpus
from icd_hier.runs.run import Run

STORED = ROOT / "tests/stored"


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("folder", sorted(path.parent for path in STORED.glob("*/model")), ids=lambda path: path.name)
def test_a_model_codes_as_it_did(folder):
    coded = load_coder(folder / "model").code(expected(folder)["text"], top=2)
    assert {entry["code"]: entry["probability"] for entry in coded} == pytest.approx(
        expected(folder)["codes"], abs=1e-4
    )


def test_a_run_opens_with_its_model_and_its_predictions():
    run, record = Run.open(STORED / "run-1/run"), expected(STORED / "run-1")
    assert run.result["val_micro_f1"] == record["val_micro_f1"] and run.history["losses"]
    assert run.scores("test").lists()[0] == run.coder().predict([record["text"]]).lists()[0] == record["ranking"]


def test_an_audit_opens_with_its_verdicts_and_its_label_sets(tmp_path):
    folder, record = shutil.copytree(STORED / "audit-1/audit", tmp_path / "audit"), expected(STORED / "audit-1")
    assert load_corpus(folder / "er").notes["codes"].tolist() == record["er"]
    store = (folder / "verdicts.jsonl").read_bytes()
    audit = audit_corpus(load_corpus(folder / "om"), folder, model=STORED / "evidence-1/model", missing=True)
    assert [row for *_, rows in audit.notes(urgent_first=False) for row in rows] == record["rows"]
    assert (folder / "verdicts.jsonl").read_bytes() == store
