"""`data`, `train`, `code` and `evaluate`, each in a process of its own."""

import json
import shutil

import pytest
from conftest import ROOT, Shell

from icd_hier import evaluate, load_coder

NOTE, TABLE = ROOT / "examples/note.txt", ROOT / "examples/notes.csv"
TRAIN = ["train", "t5-hi", "--corpus", TABLE, "--profile", "test"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model that was moved away from where it was trained, with nothing left behind."""
    shell = Shell(tmp_path_factory.mktemp("training"))
    shell(*TRAIN, "--out", "model", "--set", "window=last", "--set", "max_tokens=20")
    moved = shutil.move(shell.folder / "model", tmp_path_factory.mktemp("elsewhere") / "model")
    shutil.rmtree(shell.folder)
    return moved


def test_data_counts_what_it_read(icd_hier):
    facts = json.loads(icd_hier("data", TABLE, "--json").stdout)
    assert [facts[name] for name in ["notes", "patients", "codes", "assignments"]] == [16, 14, 8, 32]


def test_a_moved_model_codes_with_its_own_cleaning_and_truncation(icd_hier, model):
    same_ending = "Another beginning. " + NOTE.read_text().upper()
    result = icd_hier("code", NOTE, "-", "--model", model, "--format", "jsonl", "--top", 3, stdin=same_ending)
    file, piped = map(json.loads, result.stdout.splitlines())
    assert (file["note_id"], piped["note_id"]) == ("note", "stdin")
    assert list(file["codes"][0]) == ["code", "title", "probability", "assigned", "review", "evidence"]
    probabilities = [
        [entry["probability"] for entry in codes]
        for codes in [file["codes"], piped["codes"], load_coder(model).code(NOTE.read_text(), top=3)]
    ]
    assert probabilities[0] == sorted(probabilities[0], reverse=True) and len(probabilities[0]) == 3
    assert probabilities[1:] == [pytest.approx(probabilities[0], abs=1e-5)] * 2


def test_dropout_adds_an_uncertainty(icd_hier, model):
    result = icd_hier("code", NOTE, "--model", model, "--format", "jsonl", "--top", 3, "--passes", 5)
    assert [0 < entry["uncertainty"] <= 1 for entry in json.loads(result.stdout)["codes"]] == [True] * 3


def test_a_model_without_rules_has_no_practice_and_refuses_one(icd_hier, model):
    line = json.loads(icd_hier("code", NOTE, "--model", model, "--format", "jsonl").stdout)
    assert line["practice"] is line["release"] is None
    assert "--practice" in icd_hier("code", NOTE, "--model", model, "--practice", "inpatient", status=2).stderr


@pytest.mark.parametrize("layout", ["jsonl", "csv"])
def test_what_code_prints_can_be_evaluated(icd_hier, model, layout):
    coded = icd_hier.folder / f"coded.{layout}"
    coded.write_text(icd_hier("code", TABLE, "--model", model, "--format", layout, "--top", 4).stdout)
    result = json.loads(icd_hier("evaluate", "--gold", TABLE, "--predictions", coded, "--json").stdout)
    assert result == evaluate(TABLE, coded)
    assert (result["notes"], result["map_depth"], result["notes_without_predictions"]) == (16, 4, 0) and result[
        "map"
    ] > 0


def test_the_gold_codes_score_perfectly(icd_hier):
    result = json.loads(icd_hier("evaluate", "--gold", TABLE, "--predictions", TABLE, "--json").stdout)
    assert [result[name] for name in ["micro_f1", "macro_f1", "map", "codes_per_note", "td", "iic", "iib", "iit"]] == [
        1,
        1,
        None,
        2,
        0,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data", "absent.csv"], "There is no corpus"),
        (["data", NOTE], "needs the columns"),
        (["data", "."], "read as MIMIC-IV"),
        (["train", "t6", "--out", "model"], "There is no model 't6'"),
        (["train", "t5", "--out", "model", "--set", "epochs=0"], "at least 1"),
        (["reproduce", "--profile", "fast"], "There is no profile"),
        (["reproduce", "--only", "trainng"], "Did you mean 'training'"),
        (["code", "absent.txt", "--model", "."], "There is no file"),
        (["code", NOTE, "--model", "."], "is not a saved model"),
        (["evaluate", "--gold", TABLE, "--predictions", NOTE], "needs the columns"),
        (["code", NOTE, "--date", "03/04/2021"], "month or its day first"),
        (["code", NOTE, "--date", "2015-09-30"], "before ICD-10-CM began"),
        (["code", NOTE, "--date-column", "seen"], "is for a table"),
        (["code", TABLE, "--date-column", "seen"], "'seen'"),
        (["code", NOTE, "--terms", TABLE], "'term' and 'code'"),
        (["audit", "synthetic", "--date-column", "seen"], "is for a table"),
        (["audit", TABLE, "--date", "soon"], "not a day that we can read"),
        (["lookup", "E11.99"], "The nearest is E11.9"),
        (["lookup", "250.00"], "ICD-9"),
        (["lookup", "gout " * 201], "1,000 characters"),
        (["update", NOTE], "not a whole zip"),
        (["update", "."], "has no Tabular List"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(icd_hier, arguments, message):
    result = icd_hier(*arguments, status=2)
    assert result.stdout == "" and message in result.stderr and len(result.stderr.splitlines()) == 1
