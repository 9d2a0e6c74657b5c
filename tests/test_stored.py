"""What a release has stored opens in every later one. Add samples; never change these."""

import json
import shutil

import pytest
from conftest import ROOT

from icd_hier import audit_corpus, evaluate, load_coder, load_corpus
from icd_hier.runs.run import Run

STORED = ROOT / "tests/stored"


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def f1(record, assigned):
    return evaluate(record["gold"], assigned, resamples=0)["micro_f1"]


def assigned(model, texts):
    return [[entry["code"] for entry in codes if entry["assigned"]] for codes in model.code(texts)]


# An evidence model runs on the default coder's reader, so its scores move a little as that improves.
UNCHANGED = sorted(path.parent for path in STORED.glob("*/model") if not path.parent.name.startswith("evidence"))


@pytest.mark.parametrize("folder", UNCHANGED, ids=lambda path: path.name)
def test_a_model_codes_as_it_did(folder):
    coded = load_coder(folder / "model").code(expected(folder)["text"], top=2)
    assert {entry["code"]: entry["probability"] for entry in coded} == pytest.approx(
        expected(folder)["codes"], abs=1e-4
    )


def test_an_evidence_model_of_version_1_gives_the_same_codes():
    record = expected(STORED / "evidence-1")
    assert assigned(load_coder(STORED / "evidence-1/model"), [record["text"]]) == [list(record["codes"])]


@pytest.mark.parametrize(("name", "loss"), [("evidence-calibrated-1", 0.01), ("evidence-2", 0.03)])
def test_an_evidence_model_keeps_its_f1(name, loss):
    record, model = expected(STORED / name), load_coder(STORED / name / "model")
    assert model.coder.learned.memory.terms
    assert f1(record, assigned(model, record["texts"])) >= record["micro_f1"] - loss


def test_a_review_threshold_of_version_1_is_void_and_a_saved_copy_needs_no_migration(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("ICD_HIER_QUIET", raising=False)
    folder, texts = STORED / "evidence-calibrated-1/model", expected(STORED / "evidence-calibrated-1")["texts"][:5]
    accept, model = json.loads((folder / "model.json").read_text())["decision"]["accept"], load_coder(folder)
    assert "review threshold is void" in capsys.readouterr().err
    entries = [entry for codes in model.code(texts) for entry in codes]
    assert any(entry["probability"] > accept for entry in entries) and all(entry["review"] for entry in entries)

    model.save(tmp_path / "copy")
    copy = load_coder(tmp_path / "copy")
    assert "void" not in capsys.readouterr().err
    assert copy.code(texts) == model.code(texts) and copy.coder.former_identity == model.coder.former_identity


def test_a_version_1_model_of_notes_with_no_assessment_leaves_visits_to_the_default():
    # The default model of version 1 was one, and so is each calibrated copy of it.
    notes = ["Assessment: Hypertension. Chronic kidney disease, stage 4."]
    assert assigned(load_coder(STORED / "evidence-1/model"), notes) == assigned(load_coder(), notes)
    assert assigned(load_coder(STORED / "evidence-calibrated-1/model"), notes) != assigned(load_coder(), notes)


def test_an_evidence_run_of_version_1_opens_with_its_model():
    run, folder = Run.open(STORED / "evidence-run-1/run"), STORED / "evidence-calibrated-1"  # made from that run
    texts = expected(folder)["texts"][:5]
    assert run.coder().predict(texts).lists() == load_coder(folder / "model").scores(texts).lists()
    assert run.scores("test").notes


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
