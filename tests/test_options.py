"""Practices, dates and terms in `code` and `audit`; `lookup`; `explain`; and what start-up imports."""

import csv
import io
import json
import sys
from html.parser import HTMLParser

import pytest
from conftest import ROOT, Shell, write_table

from icd_hier import load_coder, load_corpus, lookup

BACK = "Assessment: Low back pain."
KIDNEY = "Denies chest pain.\nAssessment: Hypertension. CKD stage 3a. Pneumonia with cough."


def lines_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def assigned(line):
    return {entry["code"] for entry in line["codes"] if entry["assigned"]}


def write_visits(shell, *days):
    write_table(shell.folder / "visits.csv", [{"text": BACK, "codes": "M54.5", "Seen": day} for day in days])


def test_the_practice_is_inferred_or_given(icd_hier):
    note = "Discharge diagnoses: Probable pneumonia. Gout."
    (stay,) = lines_of(icd_hier("code", "-", "--format", "jsonl", stdin=note))
    (visit,) = lines_of(icd_hier("code", "-", "--format", "jsonl", "--practice", "outpatient", stdin=note))
    assert (stay["practice"], assigned(stay)) == ("inpatient", {"J18.9", "M10.9"})
    assert (visit["practice"], assigned(visit)) == ("outpatient", {"M10.9"})
    assert [entry["code"] for entry in stay["codes"] if entry["first"]] == ["J18.9"]
    assert all("Guidelines" in entry["reason"] for entry in stay["codes"])


def test_each_row_gets_the_release_of_its_day_and_a_late_one_warns_once(icd_hier):
    write_visits(icd_hier, "09/03/2021", "2021-10-01T00:30:00Z", "3/25/2019 9:15 AM", "", "2031-01-01", "2032-01-01")
    result = icd_hier("code", "visits.csv", "--date-column", "seen", "--date", "2017-01-01", "--format", "jsonl")
    years = [(line["release"][:6], *assigned(line)) for line in lines_of(result)]
    assert years[:4] == [("FY2021", "M54.5"), ("FY2022", "M54.50"), ("FY2019", "M54.5"), ("FY2017", "M54.5")]
    assert years[4:] == [("FY2026", "M54.50")] * 2 and result.stderr.count("past the release") == 1


def test_an_old_note_can_get_a_code_that_has_since_been_deleted():
    (entry,) = load_coder().code("Assessment: Vertigo of central origin.", date="2018-10-01")
    assert (entry["code"], entry["title"]) == ("H81.49", "Vertigo of central origin, unspecified ear")


@pytest.mark.parametrize("command", ["code", "audit"])
@pytest.mark.parametrize("day", ["03/04/2021", "25/03/2021", "2021-02-30", "2012-06-07"])
def test_a_bad_date_names_its_row_and_is_not_quoted(icd_hier, command, day):
    write_visits(icd_hier, "2021-01-01", day)
    result = icd_hier(command, "visits.csv", "--date-column", "Seen", "--format", "jsonl", status=2)
    assert "row 3 of visits.csv" in result.stderr and day not in result.stderr
    assert [line["note_id"] for line in lines_of(result)] == ["1"]


def test_an_audit_is_by_the_codes_of_each_day(icd_hier):
    write_visits(icd_hier, "2021-03-25", "2023-03-25", "")
    rows = lines_of(
        icd_hier("audit", "visits.csv", "--date-column", "Seen", "--date", "2020-01-01", "--format", "jsonl")
    )
    assert [(row["replacement"], row["rule"]) for row in rows] == [(None, None), ("M54.50", "release"), (None, None)]


def test_one_column_can_both_split_and_date_a_table(icd_hier):
    days = [f"2021-01-{day:02}" for day in range(1, 21)]
    write_table(table := icd_hier.folder / "t.csv", [{"text": day, "codes": "I10", "Seen": day} for day in days])
    notes = load_corpus(table, date_column="Seen", date="Seen").notes
    assert notes["date"].tolist() == days and notes["split"].unique().tolist() == ["train", "val", "test"]
    assert "date" not in load_corpus(table, date_column="Seen").notes
    assert json.loads(icd_hier("data", table, "--split-by-date", "Seen", "--json").stdout)["splits"]["test"] == 3


def test_a_sites_terms_add_and_forbid_codes(icd_hier):
    (icd_hier.folder / "terms.tsv").write_text("term\tcode\nZorb's trouble\te119\ngout\tnever\nasthma\t\n")
    write_table(icd_hier.folder / "t.csv", [{"text": "Assessment: Zorb's trouble. Gout. Asthma.", "codes": "E11.9"}])
    (plain,) = lines_of(icd_hier("code", "t.csv", "--format", "jsonl"))
    (own,) = lines_of(icd_hier("code", "t.csv", "--format", "jsonl", "--terms", "terms.tsv"))
    assert assigned(plain) >= {"M10.9", "J45.909"} and assigned(own) == {"E11.9"}
    rows = lines_of(icd_hier("audit", "t.csv", "--format", "jsonl", "--terms", "terms.tsv", "--missing"))
    assert [(row["code"], row["outcome"]) for row in rows] == [("E11.9", "supported")]


@pytest.mark.parametrize("layout", ["table", "html"])
def test_a_person_sees_the_rules_the_release_and_the_first_code_on_top(icd_hier, layout):
    page = icd_hier("code", "-", "--format", layout, "--date", "2024-01-01", stdin=KIDNEY).stdout
    page = page.partition('"caption"')[2] if layout == "html" else page
    assert "outpatient rules, FY2024" in page and "I.C.9.a.2" in page
    assert page.index("I12.9") < page.index("first") < page.index("N18.31")


@pytest.mark.parametrize("layout", ["jsonl", "csv"])
def test_the_default_coders_output_can_be_evaluated(icd_hier, layout):
    write_table(icd_hier.folder / "gold.csv", {"id": [1, 2], "text": [BACK, "Well."], "codes": ["M54.50", "I10"]})
    (coded := icd_hier.folder / f"coded.{layout}").write_text(icd_hier("code", "gold.csv", "--format", layout).stdout)
    result = json.loads(icd_hier("evaluate", "--gold", "gold.csv", "--predictions", coded, "--json").stdout)
    assert result["micro_f1"] == pytest.approx(2 / 3) and result["notes_without_predictions"] == 0
    if layout == "csv":
        row = next(csv.DictReader(io.StringIO(coded.read_text())))
        assert (row["first"], row["practice"], row["release"][:6]) == ("True", "outpatient", "FY2026")


@pytest.mark.parametrize("layout", ["table", "csv", "html"])
def test_an_audit_shows_an_invalid_code_and_its_rule(icd_hier, layout):
    write_table(icd_hier.folder / "t.csv", [{"text": KIDNEY, "codes": "J18.9 R05.9"}])
    shown = icd_hier("audit", "t.csv", "--format", layout).stdout
    assert [line for line in shown.splitlines() if "invalid" in line and "integral symptom" in line]


def test_lookup_gives_a_phrases_code_its_path_and_its_neighbours(icd_hier):
    found = json.loads(icd_hier("lookup", "acute", "pharyngitis", "--json").stdout)
    best, *others = found["codes"]
    assert (best["code"], best["assigned"]) == ("J02.9", True) and best["index_path"].startswith("Pharyngitis")
    assert 3 <= len(others) <= 9 and len({entry["code"] for entry in found["codes"]}) == len(found["codes"])
    assert found == lookup("acute pharyngitis") and not any(entry["assigned"] for entry in others)
    assert lookup("low back pain", date="2021-01-01")["codes"][0]["code"] == "M54.5"


def test_lookup_gives_a_codes_place_notes_and_dates(icd_hier):
    found = json.loads(icd_hier("lookup", "n183", "--json").stdout)
    assert [entry["code"] for entry in found["ancestors"]] == ["14", "N17-N19", "N18"]
    assert [entry["code"] for entry in found["children"]] == ["N18.30", "N18.31", "N18.32"]
    assert (found["billable"], found["last_day"]) == (False, "2020-09-30")
    assert any("I12" in line for line in found["instructions"]["Code first"])
    assert "high blood pressure" in icd_hier("lookup", "i10").stdout


def test_an_explanation_shows_every_stage_and_keeps_the_notes_text_as_text():
    explanation = load_coder().explain(f'{KIDNEY} Gout <script src="x" <img onerror=f() & <b', date="2024-01-01")
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page := explanation._repr_html_())
    assert "mark" in tags and not tags & {"script", "img"} and "&lt;script" in page
    for shown in (page, repr(explanation)):
        assert all(part in shown for part in ["FY2024", "denied", "index", "I10 → I12.9", "I.C.9.a.2", "log-odds"])


@pytest.mark.parametrize("name", ["note.txt", "notes.csv"])
def test_coding_imports_nothing_heavy(tmp_path, name):
    shell = Shell(tmp_path, [sys.executable, "-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in shell("code", ROOT / "examples" / name).stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pandas", "scipy", "pyarrow", "jinja2", "torch", "sklearn", "lightgbm"}
