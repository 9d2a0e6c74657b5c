"""`evaluate` and `calibrate` on a user's tables, and their agreement with `train`."""

import json
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from icd_hier import UserError, calibrate_coder, evaluate, load_coder, load_corpus, train_coder
from icd_hier.cli.main import app
from icd_hier.core.settings import Profile
from icd_hier.data.corpus import Corpus
from icd_hier.models.registry import registry
from icd_hier.runs.source import dependencies


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in this process and in an empty folder, and give what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))

    def run(command, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.csv").write_text(content, encoding="utf-8")
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


SCORE = "evaluate --gold gold.csv --predictions coded.csv"


@pytest.mark.parametrize(("column", "option"), [("encounter_id", ""), ("hadm_id", ""), ("Stay", " --id-column Stay")])
def test_tables_are_matched_by_their_ids(run, column, option):
    files = {"gold": f"{column},codes\nA,I10\nB,J18.9\n", "coded": f"{column},codes\nB,J18.9\nA,I10\n"}
    assert json.loads(run(f"{SCORE} --json{option}", **files))["micro_f1"] == 1


@pytest.mark.parametrize("columns", [("Stay", "Stay"), ("Stay", "note_id"), ("note_id", "Stay")])
def test_tables_are_never_matched_by_row_number(run, columns):
    gold, coded = f"{columns[0]},codes\n2,I10\n1,J18.9\n", f"{columns[1]},codes\n1,J18.9\n2,I10\n"
    with pytest.raises(UserError, match="never matched by number"):
        run(SCORE, gold=gold, coded=coded)
    with pytest.raises(UserError, match="never matched by number"):
        evaluate(pd.read_csv("gold.csv"), pd.read_csv("coded.csv"))


@pytest.mark.parametrize("layout", ["csv", "jsonl", "xlsx"])
def test_ids_that_look_like_formulas_come_back(run, layout):
    gold = "note_id,text,codes\n-12,Hypertension.,I10\n+5,Pneumonia.,J18.9\n=7,Pneumonia.,J18.9\n007,Gout.,M10.9\n"
    run(f"code gold.csv --format {layout} --out coded.{layout}", gold=gold)
    result = json.loads(run(f"evaluate --gold gold.csv --predictions coded.{layout} --json"))
    assert (result["micro_f1"], result["notes_without_predictions"]) == (1, 0)


def test_gold_codes_that_were_carried_along_are_not_taken_for_predictions(run):
    run("code gold.csv --format csv --keep codes --out coded.csv", gold="note_id,text,codes\na,Hypertension.,J18.9\n")
    assert json.loads(run(f"{SCORE} --json"))["micro_f1"] == 0


def test_a_review_scores_only_the_reviewed_notes(run):
    gold = '\ufeff"note_id","text","codes","reviewed"\r\n"a","HTN.","I10;E11.9","true"\r\n"b","Well.","","true"\r\n'
    result = json.loads(run(f"{SCORE} --json", gold=gold, coded="note_id,codes\nc,I10\nb,J18.9\na,I10\n"))
    assert [result[name] for name in ["notes", "precision", "recall", "predicted_notes_not_in_gold"]] == [
        2,
        0.5,
        0.5,
        1,
    ]
    assert run(f"{SCORE} --errors note").splitlines()[1:] == ["a,1,E11.9,,I10", "b,1,,J18.9,"]
    listed = json.loads(run(f"{SCORE} --errors code --json"))["errors_by_code"]
    assert [(row["code"], row["missed"], row["extra"]) for row in listed] == [("E11.9", 1, 0), ("J18.9", 0, 1)]


def test_calibration_counts_reviewed_notes_that_were_left_with_no_code(tmp_path):
    review = pd.DataFrame({"note_id": range(60), "text": "Hypertension.", "codes": ["I10"] * 54 + [""] * 6})
    result = calibrate_coder(review.assign(reviewed=True), 0.7, tmp_path / "model")
    assert (result["notes"], result["precision"]) == (60, 0.9)


def test_two_predictions_give_the_second_minus_the_first(run):
    files = {"gold": "note_id,codes\na,I10\nb,J18.9\n", "coded": "note_id,codes\na,I10\nb,I10\n"}
    result = json.loads(run(f"{SCORE} --predictions gold.csv --json", **files))
    assert (result["micro_f1"], result["second"]["micro_f1"]) == (0.5, 1)
    assert result["difference"]["micro_f1"] == {"value": 0.5, "interval": [0, 1], "p": pytest.approx(0.5, abs=0.06)}
    assert "difference" in run(f"{SCORE} --predictions gold.csv").splitlines()[0]
    with pytest.raises(UserError, match="once, or twice"):
        run(f"{SCORE} --predictions gold.csv --predictions gold.csv")


def test_a_dataframe_is_scored_against_what_the_coder_gives_for_it():
    notes = pd.DataFrame({"id": ["b", "a"], "Text": ["Hypertension.", "Pneumonia."], "Dx": ["I10", "J18.9"]})
    assert evaluate(notes, load_coder().code(notes), codes="Dx", resamples=0)["micro_f1"] == 1


@pytest.mark.parametrize(
    ("gold", "settings"),
    [("synthetic", "top_codes=12"), ("table.csv", "code_length=3"), ("table.csv", "max_notes=50")],
)
def test_it_agrees_with_train(run, gold, settings):
    notes = load_corpus(profile=Profile.load("test")).notes
    notes.assign(codes=notes["codes"].str.join(";")).drop(columns=["split", "evidence"], errors="ignore").to_csv(
        "table.csv"
    )
    corpus = load_corpus(gold, profile=Profile.load("test"))
    trained = train_coder("tfidf-lr", corpus, "model", "test", [settings])
    coded = load_coder("model").code(corpus.notes["text"], top=256)
    lines = (
        json.dumps({"note_id": i, "codes": codes}) for i, codes in zip(corpus.notes["note_id"], coded, strict=True)
    )
    Path("coded.jsonl").write_text("\n".join(lines))
    options = f"--part test --model model --profile test --set {settings} --json"
    result = json.loads(run(f"evaluate --gold {gold} --predictions coded.jsonl {options}"))
    shared = {name: value for name in result if (value := trained.get(f"test_{name}")) is not None}
    assert shared.keys() >= {"micro_f1", "macro_f1", "precision_at_8", "r_precision", "exact_match", "macro_auroc"}
    assert {name: result[name] for name in shared} == pytest.approx(shared, abs=1e-4)
    assert result["gold_codes_covered"] == trained["gold_codes_covered"] and 0 < result["micro_f1"] < 1


def test_evidence_is_scored_where_the_gold_has_spans():
    marks = [{"code": "I10", "spans": [[4, 26]]}, {"code": "T81.4XX", "spans": [[28, 43]]}]
    note = {"note_id": "a", "patient_id": "p", "split": "test", "codes": ["I10", "T81.4XX"], "evidence": marks}
    corpus = Corpus("marked", pd.DataFrame([note | {"text": "Has essential hypertension. Wound infection."}]))
    said = [
        {"code": "I10", "evidence": [{"start": 14, "end": 26, "text": "hypertension"}]},
        {"code": "T81.4XX", "evidence": [{"start": 0, "end": 3, "text": "Has"}]},
    ]
    for gold in (corpus, corpus.notes):
        result = evaluate(gold, {"a": said})
        assert [result[f"evidence_{name}"] for name in ["precision", "recall", "hit_rate"]] == [0.5, 0.25, 0.5]
    translated = corpus.notes.assign(text="Tiene hipertensión esencial. Infección de la herida.")
    assert "evidence_f1" not in evaluate(translated, {"a": said})


def test_changing_a_reported_metric_retrains_nothing():
    hashed = dependencies([*(entry.module for entry in registry().values()), "icd_hier.runs.execution"])
    ours = {module.rpartition(".")[2] for module in hashed if module.startswith("icd_hier.evaluation.")}
    assert ours <= {"matrices", "validation", "decisions"}
