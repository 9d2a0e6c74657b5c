"""`icd-hier audit`, with the default judge. `test_llm_servers.py` has the other."""

import json
import random
import shutil
from functools import partial

import pandas as pd
import pytest
from conftest import ROOT, write_table

from icd_hier import UserError, audit_corpus, load_coder, load_corpus
from icd_hier.audit.noise import plant_noise
from icd_hier.core.parallel import parallel_map
from icd_hier.data.corpus import Corpus
from icd_hier.icd.releases import parse_day, release_on
from icd_hier.icd.rules import billable_siblings, is_billable


def ward(folder, texts, codes="I15.9"):
    write_table(folder / "ward.csv", [{"text": text, "codes": codes} for text in texts])
    return load_corpus(folder / "ward.csv")


def test_the_default_judge_through_the_command_line(icd_hier):
    text = "Café <script>alert(1)</script> owner.\r\nKnown hypertension and gout. Left knee pain. No pneumonia."
    write_table(icd_hier.folder / "ward.csv", [{"note_id": "=<b>", "text": text, "codes": "i10 M25.561 J18.9"}])
    command = ["audit", "ward.csv", "--out", "audit", "--format"]
    rows = [json.loads(line) for line in icd_hier(*command, "jsonl", "--missing").stdout.splitlines()]
    assert [(row["code"], row["supported"], row["replacement"], row["charted"]) for row in rows] == [
        ("I10", True, None, True),
        ("M25.561", True, "M25.562", True),
        ("J18.9", False, None, True),
        ("M10.9", True, None, False),
    ]
    assert all(text[span["start"] : span["end"]] == span["text"] for row in rows for span in row["evidence"])
    assert [line[:5] for line in icd_hier(*command, "csv").stdout.splitlines()[1:]] == ["'=<b>"] * 3
    page = icd_hier(*command, "html").stdout
    assert "<script>" not in page and all(f'"{code}"' in page for code in ["I10", "M25.561", "J18.9", "M10.9"])
    assert json.loads(icd_hier("data", "audit/ev", "--json").stdout)["assignments"] == 2
    assert (icd_hier.folder / "audit").stat().st_mode & 0o077 == 0


def rows_of(folder, text, codes, **options):
    """The audit of one note, by code."""
    audit = audit_corpus(ward(folder, [text], codes), folder / f"audit{len(list(folder.iterdir()))}", **options)
    return {row["code"]: row for row in next(audit.notes())[2]}


def test_planted_mistakes_are_caught_and_right_codes_pass(tmp_path):
    notes = pd.read_csv(ROOT / "tests/cases/notes.csv", index_col="note_id")
    planted = pd.read_csv(ROOT / "tests/cases/planted.csv", keep_default_na=False)
    charts = [{"note_id": name, "text": note.text, "codes": note.codes} for name, note in notes.iterrows()]
    for number, mistake in planted.iterrows():
        text, codes = notes.loc[mistake.note_id]
        codes = [code for code in codes.split(";") if code != mistake.right_code] + [mistake.charted_code]
        charts.append({"note_id": f"planted{number}", "text": text, "codes": ";".join(codes)})
    write_table(tmp_path / "charts.csv", charts)
    table = audit_corpus(load_corpus(tmp_path / "charts.csv"), tmp_path / "audit").table()
    outcomes = table.set_index(["note_id", "code"])["outcome"]
    mistakes = outcomes[[(f"planted{number}", code) for number, code in planted["charted_code"].items()]]
    assert (~mistakes.isin(["supported", "undecided"])).mean() >= 0.9
    assert (outcomes[notes.index] == "supported").mean() >= 0.9
    assert table["replacement"].dropna().map(is_billable).all()
    assert table["evidence"][table["outcome"] == "supported"].map(bool).all()


@pytest.mark.parametrize(
    ("text", "code", "replacement"),
    [
        ("Fracture of neck of femur.", "S72.00", "S72.009A"),
        ("Type 2 diabetes.", "E11", "E11.9"),
        ("Cough.", "R05", "R05.9"),
        ("Low back pain.", "M54.5", "M54.50"),
        ("Sprain of the right ankle.", "S93.401", "S93.401A"),
        ("She fell and has a bruised left knee. Fall.", "W19.A", "W19.XXXA"),
    ],
)
def test_a_code_that_is_not_billable_has_evidence_and_does_not_stand(tmp_path, text, code, replacement):
    row = rows_of(tmp_path, text, code)[code]
    assert (row["outcome"], row["supported"], row["replacement"]) == ("replaced", True, replacement)


def test_a_note_is_audited_against_the_codes_of_its_day(tmp_path):
    corpus = ward(tmp_path, ["Assessment: Cough."], "R05")
    notes = pd.concat([corpus.notes] * 3, ignore_index=True).assign(date=["2021-09-30", "2021-10-01", ""])
    table = audit_corpus(Corpus("dated", notes), tmp_path / "dated", date="2019-01-01").table()
    assert table["outcome"].tolist() == ["supported", "replaced", "supported"]
    assert table["release"].tolist() == ["FY2021 with the update of January 2021", "FY2022", "FY2019"]
    assert rows_of(tmp_path, "Assessment: Cough.", "R05.9", date="2019-01-01")["R05.9"]["replacement"] == "R05"


def test_the_promises_hold_for_any_chart_on_any_day(tmp_path):
    rng, notes = random.Random(0), pd.read_csv(ROOT / "tests/cases/notes.csv")
    pool, charts = ";".join(notes["codes"]).split(";"), []
    for own in notes["codes"].str.split(";"):
        near = [rng.choice(billable_siblings(code)[:12] or [code]) for code in own]
        broken = [code[: rng.randint(3, 7)].rstrip(".") for code in own] + [code + "9" for code in own[:2]]
        charts.append(list(dict.fromkeys([*own[::2], *near, *broken, *rng.sample(pool, 5), "I64"])))
    days = [rng.choice(["", "2015-10-01", "2019-06-01", "2023-04-01"]) for _ in charts]
    corpus = Corpus("any", notes.assign(codes=charts, date=days, patient_id=notes["note_id"], split="test"))
    for (_, _, rows), day in zip(audit_corpus(corpus, tmp_path, missing=True).notes(), days, strict=True):
        release = release_on(parse_day(day))
        passed = [row["code"] for row in rows if row["outcome"] in ("supported", "undecided", "missing")]
        assert all(map(release.is_billable, passed + [row["replacement"] for row in rows if row["replacement"]]))
        for row in rows:
            assert row["replacement"] != row["code"] and bool(row["replacement"]) == (row["outcome"] == "replaced")
            assert not row["supported"] or (row["evidence"] and all(quote["text"] for quote in row["evidence"]))
            assert row["rule"] or row["outcome"] not in ("replaced", "invalid")
            assert row["supported"] is None or not row["charted"] or (row["support"] >= 0.5) == row["supported"]


def test_the_practice_and_a_sites_terms_count_and_belong_to_the_audit(tmp_path):
    text = "Assessment: Probable pneumonia. Blue folder."
    outcomes = [
        rows_of(tmp_path, text, "J18.9", practice=name)["J18.9"]["outcome"] for name in ["outpatient", "inpatient"]
    ]
    assert outcomes == ["invalid", "supported"]
    assert rows_of(tmp_path, text, "Z66", terms={"blue folder": "Z66"})["Z66"]["outcome"] == "supported"
    audit_corpus(corpus := ward(tmp_path, [text], "Z66"), tmp_path / "plain")
    for option in [{"practice": "inpatient"}, {"date": "2020-01-01"}, {"terms": {"blue folder": "Z66"}}]:
        with pytest.raises(UserError, match="Name a new folder"):
            audit_corpus(corpus, tmp_path / "plain", **option)


def test_a_denial_or_a_relative_comes_with_its_cue(tmp_path):
    text = "HPI: She denies wheezing or chest pain. Her brother has epilepsy.\nFamily History:\nGout\nAssessment: Acne."
    rows = rows_of(tmp_path, text, "R07.9 G40.909 M10.9")
    for code, cue in [("R07.9", "denies"), ("G40.909", "brother"), ("M10.9", "Family History")]:
        assert rows[code]["outcome"] == "unsupported" and any(cue in quote["text"] for quote in rows[code]["evidence"])


def test_only_lack_of_evidence_strikes_a_code_from_a_label_set(tmp_path):
    corpus = ward(tmp_path, ["Assessment: Pneumonia, with cough. Headache."], "J18.9 R05.9 R51 C61")
    audit = audit_corpus(corpus, tmp_path / "audit")
    assert audit.table()["outcome"].tolist() == ["supported", "invalid", "replaced", "unsupported"]
    sets = [audit.label_sets[name].notes["codes"][0] for name in ["EV", "ER"]]
    assert sets == [["J18.9", "R05.9", "R51"], ["J18.9", "R05.9", "R51.9"]]


def test_a_missing_code_is_one_that_the_coder_assigns(tmp_path):
    for text in pd.read_csv(ROOT / "tests/cases/notes.csv")["text"][::3]:
        missing = {code for code, row in rows_of(tmp_path, text, "A00.0", missing=True).items() if not row["charted"]}
        assert missing and missing <= {found["code"] for found in load_coder().code(text) if found["assigned"]}


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_audit_by_the_former_default_judge_keeps_its_verdicts(tmp_path, is_finished):
    folder = shutil.copytree(ROOT / "tests/stored/audit-1/audit", tmp_path / "audit")
    record = json.loads((folder / "audit.json").read_text()) | {"model": "48160e7a6a8e93c88bab"}
    (folder / "audit.json").write_text(json.dumps(record))
    if not is_finished:
        (folder / "verdicts.jsonl").unlink()
    for _ in range(2):
        audit = audit_corpus(load_corpus(folder / "om"), folder)
        assert audit.table()["replacement"][1] == ("M25.569" if is_finished else "M25.562")
    assert json.loads((folder / "audit.json").read_text()) == record | {"version": 1 if is_finished else 2}


def test_an_llm_cannot_pass_a_code_that_is_not_in_force(llm, tmp_path):
    for day, outcomes in [(None, ["invalid", "supported"]), ("2020-01-01", ["supported", "replaced"])]:
        rows = rows_of(tmp_path, "Cough, backache", "R05 M54.50", endpoint=llm.url, date=day)
        assert [rows[code]["outcome"] for code in ["R05", "M54.50"]] == outcomes


def test_planted_codes_in_codiesp_get_less_support(open_data, monkeypatch, tmp_path):
    from sklearn.metrics import roc_auc_score

    monkeypatch.setenv("ICD_HIER_DATA", str(open_data("codiesp.zip").parent))
    spoiled, key = plant_noise(Corpus("dev", load_corpus("codiesp").split("test")))
    key["support"] = audit_corpus(spoiled, tmp_path).table()["support"].fillna(0.5)
    two = key.query("kind in ['true', 'foreign']")
    assert roc_auc_score(two["kind"] == "true", two["support"]) > 0.93


def test_worker_processes_give_the_same_verdicts(monkeypatch):
    notes = pd.read_csv(ROOT / "tests/cases/notes.csv")
    monkeypatch.setattr("icd_hier.audit.evidence_judge.parallel_map", partial(parallel_map, processes=1))
    alone = audit_corpus(notes, missing=True).verdicts
    # A worker is passed over until it has started, so wait for it, and give it every note.
    monkeypatch.setattr("icd_hier.audit.evidence_judge.parallel_map", partial(parallel_map, processes=2))
    monkeypatch.setattr("icd_hier.core.parallel._PATIENCE", 1e-6)
    monkeypatch.setattr("icd_hier.core.parallel._Worker.has_room", lambda worker: True)
    assert audit_corpus(notes, missing=True).verdicts == alone
