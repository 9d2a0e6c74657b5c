"""The model that ships in the package, held to what its card says."""

import json

import pandas as pd
import pytest
from conftest import ROOT

from icd_hier import evaluate, load_coder, load_corpus
from icd_hier.evaluation.reliability import calibration_error
from icd_hier.icd.catalogue import catalogue
from icd_hier.icd.rules import conflict

NOTE = ROOT / "examples/note.txt"


@pytest.fixture(scope="module")
def coder():
    return load_coder()


def assigned(coder, text, **options):
    return {entry["code"] for entry in coder.code(text, **options) if entry["assigned"]}


def test_code_works_with_no_model_named(icd_hier):
    [line] = icd_hier("code", NOTE, "--format", "jsonl").stdout.splitlines()
    codes = json.loads(line)["codes"]
    assert {entry["code"] for entry in codes if entry["assigned"]} == {"J18.9", "E11.9", "I10"}
    assert all(entry["evidence"] for entry in codes)
    assert sum(file.stat().st_size for file in (ROOT / "resources/default_model").iterdir()) < 10e6


def test_offsets_slice_the_file_and_markup_stays_text(icd_hier):
    text = "Café owner <script>alert(1)</script>.\r\nKnown hypertension.\r\n"
    (icd_hier.folder / "<b>.txt").write_bytes(text.encode())
    [span] = json.loads(icd_hier("code", "<b>.txt", "--format", "jsonl").stdout)["codes"][0]["evidence"]
    assert text[span["start"] : span["end"]] == span["text"] == "hypertension"
    page = icd_hier("code", "<b>.txt", "--format", "html").stdout
    assert ">hypertension</mark>" in page and "<script>" not in page and "<h2>&lt;b&gt;</h2>" in page


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("", set()),
        ("Milk, eggs, bread, cold cuts, chicken breast, kidney beans, paper towels", set()),
        ("Denies chest pain, fever or cough. Pneumonia was ruled out. Return if he develops a rash.", set()),
        ("No hypertension. Has diabetes.", {"E11.9"}),
        ("Her mother had breast cancer.", {"Z80.3"}),
        ("Type 1 diabetes. COPD exacerbation.", {"E10.9", "J44.1"}),
        ("HTN, T2DM, left knee pain, s/p CABG.", {"I10", "E11.9", "M25.562", "Z95.1"}),
        ("PMH: asthma.\nAssessment:\n1. Pneumonia\n2. Cough\n3. CKD 3b", {"J18.9", "N18.32"}),
        ("HPI: pain in the right knee.\nA/P:\n- Knee OA\n- Ankle sprain, left\n- r/o DVT", {"M17.11", "S93.402A"}),
        ("Impression: bilateral tennis elbow", {"M77.11", "M77.12"}),
        ("HPI: fell off a ladder.\nImpression: right wrist sprain", {"S63.501A", "W11.XXXA"}),
        ("HPI: fell off a ladder last year.\nImpression: gout", {"M10.9"}),
        ("Not diabetic. Does not smoke.", set()),
        ("Her mother had gout.\nAssessment: Pneumonia. She also has asthma.", {"J18.9", "J45.909"}),
        ("Impression: headache, possible migraine", {"R51.9"}),
    ],
)
def test_what_is_assigned(coder, text, codes):
    assert assigned(coder, text) == codes


def test_codiesp_scores_hold_and_no_rule_is_broken(coder, open_data, monkeypatch):
    monkeypatch.setenv("ICD_HIER_DATA", str(open_data("codiesp.zip").parent))
    test = load_corpus("codiesp").examples("test")
    coded, scores = coder.code(test.texts, top=256), coder.scores(test.texts)
    result = evaluate(test.codes, coded)
    assert result["micro_f1"] > 0.55 and result["map"] > 0.55
    assert calibration_error(scores.probability, scores.hits(test.codes)) < 0.06
    for notes in (coded, coder.code(test.texts, hierarchical=True)):
        for entries in notes:
            codes = [entry["code"] for entry in entries if entry["assigned"]]
            assert not [(a, b) for i, a in enumerate(codes) for b in codes[:i] if conflict(a, b)]
            assert all(entry["evidence"] for entry in entries if entry["assigned"])


def test_outpatient_notes_get_billable_codes_that_all_need_review(coder, open_data):
    notes = pd.read_csv(open_data("outpatient.csv"))
    gold, coded = notes["codes"].str.split(";").tolist(), coder.code(notes["text"], top=10)
    assert evaluate(gold, coded)["micro_f1"] > 0.3
    assert evaluate(gold, [[entry["code"] for entry in entries] for entries in coded])["recall"] > 0.6
    given = [entry for entries in coded for entry in entries if entry["assigned"]]
    assert {entry["code"] for entry in given} <= catalogue().titles.keys() - catalogue().parents
    assert all(entry["review"] for entry in given)


def test_calibrate_lets_sure_codes_through_and_says_when_data_is_too_little(icd_hier):
    result = icd_hier(
        "calibrate", "--corpus", ROOT / "examples/notes.csv", "--precision", 0.9, "--out", "model", status=2
    )
    assert "Too little data" in result.stderr and not (icd_hier.folder / "model").exists()
    facts = json.loads(
        icd_hier("calibrate", "--corpus", "synthetic", "--precision", 0.6, "--out", "model", "--json").stdout
    )
    assert facts["precision_lower_bound"] >= 0.6
    assert [entry["review"] for entry in load_coder(icd_hier.folder / "model").code("Assessment: hypertension")] == [
        False
    ]
