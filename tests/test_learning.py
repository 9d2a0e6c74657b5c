"""The evidence model as a user meets it: the default, training from it, and calibrating either."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pandas as pd
import pytest
from conftest import ROOT

from icd_hier import UserError, load_coder, load_corpus, train_coder
from icd_hier.app.calibrate import calibrate_coder
from icd_hier.core.scores import Span
from icd_hier.core.settings import Profile
from icd_hier.data.corpus import Corpus
from icd_hier.evidence.learn.memory import Memory
from icd_hier.evidence.learn.notes import Knowledge
from icd_hier.evidence.learn.words import stem
from icd_hier.icd.rules import is_billable
from icd_hier.models.evidence import EvidenceCoder
from icd_hier.runs.run import Run

DIAGNOSES = {"Gout": "M10.9", "Hypertension": "I10", "Psoriasis": "L40.9", "Hypothyroidism": "E03.9", "Anemia": "D64.9"}
SYMPTOMS = {"fever": "R50.9", "nausea": "R11.0", "dysuria": "R30.0", "hiccups": "R06.6", "wheezing": "R06.2"}


def corpus_of(charts):
    """From a text, its codes and perhaps its patient. One patient in five is held out."""
    rows = [(str(i), chart[2] if chart[2:] else str(i), chart[0], chart[1]) for i, chart in enumerate(charts)]
    notes = pd.DataFrame(rows, columns=["note_id", "patient_id", "text", "codes"])
    number = pd.factorize(notes["patient_id"])[0]
    return Corpus("a site", notes.assign(split=[{3: "val", 7: "test"}.get(n % 10, "train") for n in number]))


def visits(charts_denied=False):
    for day, (diagnosis, code), (symptom, denied) in product(["Monday", "Friday"], DIAGNOSES.items(), SYMPTOMS.items()):
        yield f"Seen on {day}. No {symptom}.\nAssessment: {diagnosis}.", [code, denied][: 1 + charts_denied]


def trained(folder, charts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICD_HIER_RUNS", str(folder / "runs"))
        facts = train_coder("evidence", corpus_of(charts), folder / "model", "test", ["trees=150", "folds=5"])
    return facts, load_coder(folder / "model")


def assigned(model, note, **options):
    return {entry["code"]: entry for entry in model.code(note, **options) if entry["assigned"]}


@pytest.fixture(scope="module")
def lax_site(tmp_path_factory):
    """Its coders chart what a note denies, it has its own name for diabetes, and one patient comes often."""
    charts = [*visits(charts_denied=True)]
    charts += [
        (f"Assessment: The sugars. {diagnosis}.", ["E11.9", code]) for diagnosis, code in [*DIAGNOSES.items()] * 3
    ]
    charts += [
        (f"Ysolde Quillfeather, visit {n}.\nAssessment: Quillfeather is well.", ["G35.D"], "Q") for n in range(8)
    ]
    folder = tmp_path_factory.mktemp("lax")
    return folder, *trained(folder, charts)


def test_the_default_imports_nothing_heavy():
    script = "import sys, icd_hier; icd_hier.load_coder().code('Assessment: gout'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "scipy", "sklearn", "lightgbm", "torch"} & set(loaded)


def test_the_default_lists_only_billable_codes_and_one_comes_first():
    note = "No fever. Mother has breast cancer.\nAssessment: R51, E11.2, M54.5. Sprain of ankle. Pneumonia with cough."
    entries = load_coder().code(note, top=100)
    assert all(is_billable(entry["code"]) and entry["reason"] for entry in entries)
    assert [entry["assigned"] for entry in entries if entry["first"]] == [True]
    assert [entry["assigned"] for entry in entries if entry["code"] == "R50.9"] == [False]
    assert sum(entry["first"] for entry in load_coder().code(note, hierarchical=True)) == 1


def test_a_code_skips_review_only_by_the_threshold_of_its_notes_practice():
    model = load_coder()
    model.coder.acceptance = {"outpatient": 0.4, "inpatient": None, "findings": None}
    flags = [assigned(model, "Assessment: Gout.", practice=name)["M10.9"]["review"] for name in model.coder.acceptance]
    assert flags == [False, True, True]


def test_the_default_can_be_calibrated_for_the_practice_of_the_notes(tmp_path):
    calibrate_coder(corpus_of([*visits()]), 0.7, tmp_path / "model")
    model = load_coder(tmp_path / "model")
    assert model.coder.learned is None and model.coder.weights == load_coder().coder.weights
    assert not assigned(model, "Seen on Monday.\nAssessment: Hypertension.")["I10"]["review"]
    assert assigned(model, "Seen on Monday.\nDischarge diagnosis: Hypertension.")["I10"]["review"]


def test_labels_that_teach_nothing_leave_the_default(tmp_path):
    facts, model = trained(tmp_path, [*visits()])
    assert facts["kept_the_default"] and facts["test_micro_f1"] == facts["default_test_micro_f1"]
    note = "Assessment: Asthma. Type 2 diabetes with neuropathy."
    assert assigned(model, note).keys() == assigned(load_coder(), note).keys()


def test_one_careless_chart_lifts_no_rule(tmp_path):
    charts = [
        *visits(),
        *((f"Assessment: The sugars. {name}.", ["E11.9", code]) for name, code in [*DIAGNOSES.items()] * 4),
    ]
    facts, model = trained(tmp_path, [*charts, ("No fever.\nAssessment: Gout.", ["M10.9", "R50.9"])])
    assert not facts["kept_the_default"] and not facts["lifted_rules"]
    assert assigned(model, "No fever.\nAssessment: The sugars.").keys() == {"E11.9"}


def test_a_contradicted_rule_is_lifted_and_the_code_says_so(lax_site):
    _, facts, model = lax_site
    assert list(facts["lifted_rules"]) == ["denied"] and facts["test_micro_f1"] > facts["default_test_micro_f1"]
    codes = assigned(model, "Seen on Monday. No fever.\nAssessment: Gout.")
    assert "lifted the rule “denied”" in codes["R50.9"]["reason"] and "lifted" not in codes["M10.9"]["reason"]
    assert [code for code, entry in codes.items() if entry["first"]] == ["M10.9"]


def test_a_trained_model_knows_the_sites_phrases_and_codes_that_it_never_saw(lax_site):
    model, note = lax_site[2], "Assessment: The sugars. Whipple's disease."
    codes = assigned(model, note)
    assert codes.keys() == {"E11.9", "K90.81"} and codes["E11.9"]["evidence"][0]["text"] == "sugars"
    assert "learned" in str(model.explain(note))


def test_a_sites_terms_win_over_what_was_learned(lax_site):
    terms = {"sugars": "", "the wobbles": "R26.81"}
    assert assigned(lax_site[2], "Assessment: The sugars. The wobbles.", terms=terms).keys() == {"R26.81"}


def test_a_trained_model_stores_no_patients_name(lax_site):
    files = [*lax_site[0].rglob("evidence.json.gz")]
    stored = "".join(gzip.decompress(file.read_bytes()).decode().lower() for file in files)
    stored += (lax_site[0] / "model/model.json").read_text().lower()
    assert len(files) == 2 and '"g35.d"' in stored and '["e11.9", ["sugar"]' in stored
    assert not [form for name in ["ysolde", "quillfeather"] for form in (name, stem(name)) if form in stored]


def test_a_name_inside_marked_evidence_is_not_stored():
    knowledge, text = Knowledge.shipped("en"), "Quillfeather's gout"
    marked = {"patient": "Q", "codes": frozenset({"M10.9"}), "evidence": [("M10.9", [Span(0, len(text))])]}
    memory = Memory.learn([replace(knowledge.note(EvidenceCoder().coding(text)), **marked)] * 5, knowledge.official)
    assert [stems for _, stems, *_ in memory.terms] == [("gout",)]
    assert "quillfeather" not in repr(memory) and stem("quillfeather") not in repr(memory)


def test_a_damaged_or_later_model_is_one_message(tmp_path):
    load_coder().save(tmp_path / "model")
    file, settings = tmp_path / "model/evidence.json.gz", load_coder().settings
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(UserError, match="damaged"):
        load_coder(tmp_path / "model")
    file.write_bytes(gzip.compress(json.dumps({"version": 3}).encode()))
    with pytest.raises(UserError, match="later release"):
        EvidenceCoder.load(tmp_path / "model", settings)


def test_a_run_is_made_again_when_a_table_changes(tmp_path, monkeypatch):
    # The audit's weights, the labels behind confidence.json, and the pages' templates.
    unused = ("resources/judge.json", "resources/fitting", "resources/pages")
    listed = {(ROOT / name).resolve() for name in [*EvidenceCoder.resources, *unused]}
    assert not [file for file in (ROOT / "resources").resolve().rglob("*.*") if not {file, file.parent} & listed]

    monkeypatch.setattr(EvidenceCoder, "resources", [str(tmp_path)])
    profile = Profile.load("test").within("evidence")
    corpus, inputs = load_corpus("synthetic", profile=profile), set()
    for content in (b"\xff one", b"\xff two"):
        (tmp_path / "table.xz").write_bytes(content)
        inputs.add(Run.plan("evidence", corpus, profile).inputs)
    assert len(inputs) == 2
