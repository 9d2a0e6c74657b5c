"""Every model of the ClinicalBERT study and of the benchmark, held to the same checks."""

import json

import numpy as np
import pytest
from conftest import ROOT

from icd_hier import load_coder, load_corpus, train_coder
from icd_hier.core.coder import DropoutCoder, Task
from icd_hier.evaluation.validation import best_threshold
from icd_hier.models.classifier.toy import CHARTS, NAMES, NOTES, toy_settings
from icd_hier.models.registry import entry

ATTENDING = ["caml", "multirescnn", "laat", "plm-icd", "plm-ca"]
MODELS = [(model, {}) for model in ["tfidf-lr", "tfidf-svm", "tfidf-knn", "cnn", "bigru", "bert", *ATTENDING]] + [
    ("bert", {"pooling": "join", "int8": "on"}),
    ("plm-icd", {"freeze_encoder": True, "precision": "bf16"}),
    ("laat", {"distance_weight": 20.0}),
    ("bert-similarity", {"scorer": "cosine"}),
    ("bert-similarity", {"scorer": "mlp", "freeze_encoder": True, "int8": "on"}),
    ("bert-similarity", {"scorer": "passage"}),
]


@pytest.mark.parametrize(("model", "changes"), MODELS)
def test_it_learns_saves_and_ignores_the_other_notes(model, changes, tmp_path):
    kind = entry(model).load()
    settings = toy_settings(kind, model, **changes)
    coder = kind.fit(Task(NOTES, NOTES, list(NAMES), "en", 0, tmp_path, tmp_path), settings)
    scores = coder.predict(NOTES.texts)
    assert best_threshold(scores, CHARTS)[1] > 0.85  # giving every code scores 0.57

    (tmp_path / "saved").mkdir()
    coder.save(tmp_path / "saved")
    loaded = kind.load(tmp_path / "saved", settings)
    np.testing.assert_allclose(loaded.predict(NOTES.texts).dense(NAMES), scores.dense(NAMES), atol=1e-5)
    texts = ["diabetes " * length for length in (127, 128, 129)]
    beside = loaded.predict([*texts, "pneumonia " * 400, "?"]).dense(NAMES)[:3]
    np.testing.assert_allclose(beside, [loaded.predict([text]).dense(NAMES)[0] for text in texts], atol=1e-5)
    assert loaded.predict([]).notes == 0

    assert isinstance(loaded, DropoutCoder) != model.startswith("tfidf")
    if isinstance(loaded, DropoutCoder):
        variance = loaded.predict_with_dropout(NOTES.texts[:2], passes=10).variance
        assert 0 < variance.max() <= 0.25 and not loaded.network.training
    assert (scores.evidence is not None) == (model in ATTENDING)
    if scores.evidence:
        text = "Café.\r\nwith pneumonia"
        quotes = {text[slice(*span)] for [span] in loaded.predict([text]).evidence}
        assert quotes and quotes <= {"Café", "Café.", "with pneumonia"}


def test_a_saved_similarity_model_takes_new_definitions(icd_hier, monkeypatch):
    monkeypatch.setenv("ICD_HIER_RUNS", str(icd_hier.folder))
    train_coder("bert-similarity", load_corpus(ROOT / "examples/notes.csv"), icd_hier.folder / "model", "test")
    definitions, note = {"CA40": "pneumonia", "=1+1": "fracture of rib"}, ROOT / "examples/note.txt"
    (icd_hier.folder / "new.csv").write_text("Code;Definition\n" + "\n".join(map(";".join, definitions.items())))
    result = icd_hier("code", note, "--model", "model", "--definitions", "new.csv", "--top", 5, "--format", "jsonl")
    codes = json.loads(result.stdout)["codes"]
    assert {entry["code"]: entry["title"] for entry in codes} == definitions

    load_coder(icd_hier.folder / "model").with_definitions(definitions).save(icd_hier.folder / "new")
    again = load_coder(icd_hier.folder / "new").code(note.read_text(), top=5)
    assert again == [entry | {"probability": pytest.approx(entry["probability"], abs=1e-4)} for entry in codes]
