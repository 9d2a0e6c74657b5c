"""The model that ships in the package, held to what its card says."""

import csv
import gzip
import json
import random

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from icd_hier import evaluate, load_coder
from icd_hier.core.files import cache_folder
from icd_hier.evidence.ablation import on_names, passes, reported_measures
from icd_hier.evidence.micro_f1 import micro_f1
from icd_hier.evidence.pipeline import Pipeline
from icd_hier.evidence.read.layouts import LAYOUTS
from icd_hier.evidence.retrieve.lexicon import lexicon_key
from icd_hier.icd.catalogue import catalogue, title
from icd_hier.icd.codes import parse_code
from icd_hier.icd.rules import is_billable

NOTE = ROOT / "examples/note.txt"


@pytest.fixture(scope="module")
def coder():
    return load_coder()


def assigned(coder, text, **options):
    return {entry["code"] for entry in coder.code(text, **options) if entry["assigned"]}


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_code_works_with_no_model_named(icd_hier):
    [line] = icd_hier("code", NOTE, "--format", "jsonl").stdout.splitlines()
    codes = json.loads(line)["codes"]
    assert {entry["code"] for entry in codes if entry["assigned"]} == {"J18.9", "E11.9", "I10", "Z79.84", "Z80.3"}
    assert all(entry["evidence"] and "Guidelines I" in entry["reason"] for entry in codes)
    assert [entry["code"] for entry in codes if entry["first"]] == ["J18.9"]
    assert sum(file.stat().st_size for file in (ROOT / "resources").rglob("*")) < 10e6


def test_offsets_slice_the_file_and_markup_stays_text(icd_hier):
    text = "Café owner <script>alert(1)</script>.\r\nKnown hypertension.\r\n"
    (icd_hier.folder / "<b>.txt").write_bytes(text.encode())
    [span] = json.loads(icd_hier("code", "<b>.txt", "--format", "jsonl").stdout)["codes"][0]["evidence"]
    assert text[span["start"] : span["end"]] == span["text"] == "hypertension"
    page = icd_hier("code", "<b>.txt", "--format", "html").stdout
    assert '["hypertension",[0]]' in page and "<script>" not in page and '"id":"\\u003cb\\u003e"' in page


def test_damaged_caches_are_rebuilt(icd_hier, coder):
    coder.code("gout")
    (caches := icd_hier.folder / "caches").mkdir()
    for file in [*cache_folder().glob("[cne]*.cache"), cache_folder() / f"lexicon-{lexicon_key()}.cache"]:
        content = file.read_bytes()
        (caches / file.name).write_bytes(content[:1000] if file.name.startswith(("notes", "english")) else content)
    assert "J18.9" in icd_hier("code", NOTE, ICD_HIER_CACHE=str(caches)).stdout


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
        ("Impression: headache, possible migraine", {"R51.9"}),
        ("Assessment: AKI on CKD stage 4.", {"N17.9", "N18.4"}),
        ("Assessment: Metastatic breast cancer.", {"C50.919", "C79.9"}),
        ("Assessment: Metastatic bladder carcinoma.", {"C67.9", "C79.9"}),
        ("Assessment: Metastatic melanoma.", {"C43.9", "C79.9"}),
        ("Assessment: Metastatic breast cancer to bone and liver.", {"C50.919", "C79.51", "C78.7"}),
        ("Assessment: Metastatic lung cancer to bone and left adrenal.", {"C34.90", "C79.51", "C79.72"}),
        ("Assessment: Colon cancer with mets to the liver, lung and spine.", {"C18.9", "C78.7", "C78.00", "C79.51"}),
        ("Assessment: Colon cancer. No metastases to liver, lung or bone.", {"C18.9"}),
        ("Assessment: Congestive heart failure. Right knee effusion.", {"I50.9", "M25.461"}),
        ("Assessment: Nausea and vomiting. Dislocated shoulder.", {"R11.2", "S43.006A"}),
        ("Assessment: Anemia - iron deficiency", {"D50.9"}),
        ("Assessment: Fatty liver.", {"K76.0"}),
        ("Assessment: Colon cancer, no evidence of recurrence or metastatic disease.", {"Z85.038"}),
        ("Assessment: Acute MI 2 weeks ago.", {"I21.9"}),
        ("Assessment: Acute respiratory failure due to COPD exacerbation.", {"J96.00", "J44.1"}),
        ("Impression: Normal colon and duodenum. Normal left ventricular function.", set()),
    ],
)
def test_what_is_assigned(coder, text, codes):
    assert assigned(coder, text) == codes


@pytest.mark.parametrize(("name", "failures"), [("reading", 0), ("guidelines", 0), ("more_guidelines", 25)])
def test_probes_pass(coder, name, failures):
    probes = [json.loads(line) for line in (ROOT / f"tests/cases/{name}.jsonl").read_text().splitlines()]
    failed = [p["text"] for p in probes if not passes(assigned(coder, p["text"]), p["must"], p["never"])]
    assert probes and len(failed) <= failures, failed


def test_whole_notes_get_their_codes(coder):
    notes = table(ROOT / "tests/cases/notes.csv")
    gold = [note["codes"].split(";") for note in notes]
    assert evaluate(gold, coder.code([note["text"] for note in notes]), resamples=0)["micro_f1"] > 0.85


def test_a_title_gives_its_code():
    codes = random.Random(0).sample([code for code in catalogue().titles if is_billable(code)], 600)
    assert on_names([(title(code), code) for code in codes])(Pipeline()) > 0.97


def test_a_charted_title_gives_its_code(open_data):
    with gzip.open(open_data("mimic-iv-demo/hosp/diagnoses_icd.csv.gz"), "rt") as file:
        codes = {parse_code(row["icd_code"]) for row in csv.DictReader(file) if row["icd_version"] == "10"}
    assert on_names([(title(code), code) for code in codes if is_billable(code)])(Pipeline()) > 0.99


_PIECES = [
    *"Assessment: PMH: Discharge Diagnosis: Medications: no with due to and , . ( ) / - 2/2 s/p history of left bilateral".split(),
    *"diabetes HTN CKD stage 3 sepsis E. coli fracture hip fell pregnant at 30 weeks delivered warfarin overdose BMI 41".split(),
    *"cancer metastatic breast stroke residual aphasia NIHSS 99 ulcer heel smoker quit aftercare E11.9 R51 N18.3 W19 O80".split(),
    "\n",
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=25).map(" ".join) | st.text(max_size=60))
def test_any_text_gets_billable_codes_with_evidence_and_one_first(coder, text):
    given = [entry for entry in coder.code(text) if entry["assigned"]]
    assert all(is_billable(entry["code"]) and entry["evidence"] and entry["reason"] for entry in given)
    assert all(text[span["start"] : span["end"]] == span["text"] for entry in given for span in entry["evidence"])
    assert sum(entry["first"] for entry in given) == bool(given)


def test_outpatient_notes_score_and_keep_their_codes_in_any_layout(coder, open_data):
    notes = table(open_data("outpatient.csv"))
    plain = [assigned(coder, note["text"]) for note in notes]
    measures = reported_measures(ROOT / "tests/cases", open_data("reports.csv").parent)
    assert measures["office visits"](Pipeline()) >= 0.71
    for name, layout in LAYOUTS.items():
        assert micro_f1([assigned(coder, layout(note["text"])) for note in notes], plain) >= 0.95, name


def test_reports_score(coder, open_data):
    notes = table(open_data("reports.csv"))
    gold, coded = [note["codes"].split(";") for note in notes], coder.code([note["text"] for note in notes])
    assert evaluate(gold, coded, resamples=0)["micro_f1"] >= 0.6
    firsts = [[entry["code"] for entry in entries if entry["first"]] for entries in coded]
    assert sum(first == codes[:1] for first, codes in zip(firsts, gold, strict=True)) >= 0.55 * len(notes)


def test_calibrate_lets_sure_codes_through_and_says_when_data_is_too_little(icd_hier):
    result = icd_hier(
        "calibrate", "--corpus", ROOT / "examples/notes.csv", "--precision", 0.9, "--out", "model", status=2
    )
    assert "Too little data" in result.stderr and not (icd_hier.folder / "model").exists()
    facts = json.loads(
        icd_hier("calibrate", "--corpus", "synthetic", "--precision", 0.6, "--out", "model", "--json").stdout
    )
    assert facts["precision_lower_bound"] >= 0.6
    model = load_coder(icd_hier.folder / "model")
    for practice, review in [("inpatient", False), ("outpatient", True)]:  # the synthetic notes are all of stays
        assert [entry["review"] for entry in model.code("Assessment: hypertension", practice=practice)] == [review]


@pytest.mark.parametrize(("opener", "closer"), [("<!--", "-->"), ("<script>", "</script>"), ("<STYLE>", "</style>")])
def test_markup_hides_text_only_if_it_is_closed(coder, opener, closer):
    assert assigned(coder, f"Seen {opener} today.\nHypertension.") == {"I10"}
    assert assigned(coder, f"Seen {opener} today.\nHypertension.\n{opener} Gout. {closer}") == {"I10"}
