"""Exports as hospitals write them, through the commands. All are invented and model-labelled.

Each file in `cases/files` is one kind of trouble, and stands beside other files of its kind that are written here.
"""

import base64
import csv
import gzip
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import typer
from conftest import ROOT
from openpyxl import Workbook
from typer.testing import CliRunner

from icd_hier import audit_corpus, evaluate, load_coder, load_corpus
from icd_hier.app.inputs import read_inputs
from icd_hier.cli.main import app
from icd_hier.core.errors import UserError
from icd_hier.data.columns import Columns
from icd_hier.reporting.escaping import for_spreadsheet

FILES = ROOT / "tests/cases/files"


class Result(NamedTuple):
    out: str
    said: str
    error: str

    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*arguments, fails=False):
    """A command, in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if result.exception and not isinstance(result.exception, UserError | SystemExit):
        raise result.exception
    assert bool(result.exit_code) == fails, (result.exception, result.stderr)
    return Result(result.stdout, result.stderr, str(result.exception or ""))


def assigned(result):
    return {line["note_id"]: {one["code"] for one in line["codes"] if one["assigned"]} for line in result.lines()}


def coded(*arguments):
    return assigned(run("code", *arguments, "--format", "jsonl"))


def charts(source, **options):
    notes = load_corpus(source, **options).notes
    return dict(zip(notes["note_id"], notes["codes"], strict=True))


def texts(source, **columns):
    return {note.note_id: note.text for note in read_inputs([str(source)], Columns(**columns))}


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    """Write a file in a folder that the commands run in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))

    def write(content, name="ward.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def f1(gold, predictions):
    return json.loads(run("evaluate", "--gold", gold, "--predictions", predictions, "--json").out)["micro_f1"]


# Ids


def test_two_tables_are_matched_by_their_ids(save):
    assert f1(FILES / "visit-id-gold.csv", FILES / "visit-id-predictions.csv") == 1
    gold, other = (
        save("HADM_ID,dx1,dx2\n1,I10,M109\n2,J189,\n"),
        save("Visit ID;code\n2;J18.9\n1;M10.9\n1;I10\n", "b.csv"),
    )
    assert f1(gold, other) == 1


def test_two_tables_are_never_matched_by_row_number(save):
    gold, other = save("ref,codes\nA,I10\nB,J18.9\n"), save("ref,codes\nB,J18.9\nA,I10\n", "b.csv")
    assert "id" in run("evaluate", "--gold", gold, "--predictions", other, fails=True).error


@pytest.mark.parametrize("name", ["encounter_id", "HADM_ID", "EncounterID", "Visit Number", "CSN", "document_id"])
def test_the_usual_names_of_an_id_are_known(save, name):
    assert texts(save(f"{name},text\nB7,Gout.\nA1,Asthma.\n")) == {"B7": "Gout.", "A1": "Asthma."}


def test_null_is_nobodys_id(save):
    assert load_corpus(save("id,mrn,text,codes\na,NULL,x,I10\nb,NULL,y,I10\n")).summary()["patients"] == 2
    with pytest.raises(UserError, match="has no note_id"):
        texts(save("hadm_id,text\nNULL,Gout.\nNULL,Asthma.\n"))


def test_numbering_the_notes_is_said_aloud(save):
    assert "--id-column" in run("data", save("ref,text,codes\nB7,Gout.,M10.9\n")).said
    assert not run("data", save("text,codes\nGout.,M10.9\n")).said


@pytest.mark.parametrize("layout", ["csv", "jsonl"])
def test_ids_that_look_like_formulas_still_match(save, layout):
    own = save("note_id,text,codes\n=1+1,Hypertension.,I10\n@a,Gout.,M10.9\n", "own.csv")
    for gold in [FILES / "signed-ids.csv", own]:
        assert f1(gold, save(run("code", gold, "--format", layout).out, f"coded.{layout}")) == 1


def test_a_workbooks_ids_are_as_its_sheet_shows_them():
    assert coded(FILES / "leading-zeros.xlsx") == {"0007": {"I10"}, "1234": {"J18.9"}}
    book = Workbook()
    book.active.append(["note_id", "mrn", "text", "codes"])
    book.active.append([42, 1234, "Gout.", "M10.9"])
    book.active["A2"].number_format, book.active["B2"].number_format = '"N"00000', r"000\-00\-00"
    book.save("ward.xlsx")
    assert load_corpus("ward.xlsx").notes[["note_id", "patient_id"]].to_numpy().tolist() == [["N00042", "000-12-34"]]


# Notes over several rows


def test_a_row_for_each_code_is_one_note():
    assert charts(FILES / "row-per-code.csv") == {"A": ["I10", "J18.9"]}
    verdicts = run("audit", FILES / "row-per-code.csv", "--missing", "--format", "jsonl").lines()
    assert [(row["code"], row["supported"], row.get("charted", True)) for row in verdicts] == [
        ("I10", True, True),
        ("J18.9", True, True),
    ]


def test_a_row_for_each_line_is_one_note_or_a_message():
    named = [FILES / "row-per-line.csv", "--text-column", "NOTE_TEXT"]
    assert coded(*named, "--id-column", "NOTE_CSN_ID") == {"1": {"I10"}}
    assert coded(*named, "--id-column", "PAT_ENC_CSN_ID") == {"9": {"I10"}}
    refusal = run("code", *named, fails=True)
    assert "--id-column" in refusal.error and not refusal.out


def test_lines_are_joined_in_the_order_of_their_numbers(save):
    rows = ["a,10,pneumonia.,", "b,1,Gout.,M10.9", "a,9,No evidence of,", "a,2,Hypertension.,I10"]
    table = save("\n".join(["note_id,Line Number,text,codes", *rows]))
    assert texts(table) == {"a": "Hypertension.\nNo evidence of pneumonia.", "b": "Gout."}
    assert load_corpus(table).notes["text"].tolist() == list(texts(table).values())
    table = save("\n".join(["note_id,piece,text,codes", *rows]))
    assert "--line-column" in run("data", table, fails=True).error
    assert coded(table, "--line-column", "piece") == {"a": {"I10"}, "b": {"M10.9"}}


def test_a_line_column_that_numbers_the_codes_does_not_repeat_the_text(save):
    assert texts(save("note_id,line,text,code\na,1,Gout. Asthma.,M10.9\na,2,Gout. Asthma.,J45.909\n")) == {
        "a": "Gout. Asthma."
    }


STAY = """note_id,stay,mrn,text,codes
1,A,p,Assessment: Hypertension.,I10;M10.9
2,B,q,Assessment: Asthma.,J45.909
3,A,p,Assessment: Gout.,I10;M10.9
"""


def test_the_notes_of_an_encounter_are_one_chart(save):
    assert list(coded(save(STAY))) == ["1", "2", "3"]
    assert coded("ward.csv", "--encounter-column", "stay") == {"A": {"I10", "M10.9"}, "B": {"J45.909"}}
    verdicts = run("audit", "ward.csv", "--encounter-column", "stay", "--format", "jsonl").lines()
    assert [(row["note_id"], row["supported"]) for row in verdicts] == [("A", True), ("A", True), ("B", True)]
    assert list(texts(save(STAY.replace("note_id,stay", "author,hadm_id")))) == ["A", "B"]


def test_a_sentence_cut_between_an_encounters_rows_keeps_its_denial(save):
    assert coded(save("visit_id,seq,text\n1,1,Gout. No evidence of\n1,2,pneumonia.\n")) == {"1": {"M10.9"}}


def test_two_patients_notes_are_never_one_chart(save):
    with pytest.raises(UserError, match="has the id of another patient"):
        texts(save(STAY.replace("3,A,p", "3,A,r")), encounter="stay")


# Codes


def test_codes_across_columns_are_all_read_in_order(save):
    assert charts(FILES / "wide.csv") == {"a": ["I10", "M10.9"], "b": ["J45.909", "M10.9", "I10"]}
    table = save("id,text,DX10,DX2,Principal DX,DX3\na,Gout.,R05,I10,M109,NULL\n")
    assert charts(table) == {"a": ["M10.9", "I10", "R05"]}


def test_several_columns_of_codes_can_be_named_and_one_left_out_is_mentioned(save):
    table = save("id,text,main,more,admit_dx\na,Gout.,M10.9,I10,R52\n")
    result = run("data", table, "--codes-column", "main", "--codes-column", "more", "--json")
    assert json.loads(result.out)["assignments"] == 2 and "'admit_dx'" in result.said
    assert charts(table, codes=["more", "main"]) == charts(table, codes="more,main") == {"a": ["I10", "M10.9"]}


def test_titles_and_padding_are_passed_over(save):
    assert charts(FILES / "codes-with-titles.csv") == {"1": ["E11.9"]}
    assert list(charts(FILES / "x-padded.csv").values()) == [["I10"], ["N17.9"], ["R50.9"], ["J22"]]
    table = save('id,text,codes\na,x,"Low vitamin B12 (E53.8); R69X: Illness, unspecified|J09.X2"\n')
    assert charts(table) == {"a": ["E53.8", "R69", "J09.X2"]}


def test_a_cpt_code_is_refused_as_what_it_may_be(save):
    for table in [
        FILES / "cpt.csv",
        save("text,codes\nGout.,M10.9 20610-RT\n"),
        save("text,dx1\nGout.,3074F\n", "b.csv"),
    ]:
        assert "may be a CPT procedure code" in run("data", table, fails=True).error


def test_rows_of_another_system_are_set_aside(save):
    corpus = load_corpus(FILES / "version-words.csv")
    assert corpus.counts() == {"I10": 1} and corpus.set_aside["ICD-9 rows"] == 1
    corpus = load_corpus(save("id,text,code,Code Type\na,x,I10,ICD10CM\na,x,V58.61,ICD9\na,x,99213,CPT\n"))
    assert (corpus.counts(), corpus.set_aside) == ({"I10": 1}, {"ICD-9 rows": 1, "CPT rows": 1})


def test_vaguer_names_for_codes_and_their_system_are_known(save):
    rows = "id,text,Diagnosis 1,Diagnosis 2,version\na,x,I10,M109,9\nb,y,V58.61,,ICD-9\n"
    assert charts(save(rows)) == {"a": ["I10", "M10.9"]}


def test_a_code_that_cannot_be_billed_is_not_supported():
    verdicts = run("audit", FILES / "not-billable.csv", "--format", "jsonl").lines()
    assert len(verdicts) == 6 and {row["outcome"] for row in verdicts} <= {"replaced", "invalid"}


# Formats


def test_tables_are_read_as_excel_saved_them():
    for name in ["windows-1252.csv", "utf-16.txt"]:
        assert texts(FILES / name) == {"001": "Assessment: Patient’s hypertension – stable. Temp 38°C."}
        assert charts(FILES / name) == {"001": ["I10"]}
    assert coded(FILES / "tabs.txt") == {"1": {"I10"}, "2": {"J18.9"}}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig", "utf-32"])
def test_an_accent_late_in_a_file_is_read(save, encoding):
    rows = "".join(f"{number}\t{'Well. ' * 50}\r\n" for number in range(500))
    data = f"id\ttext\r\n{rows}z\tMénière’s\r\n".encode(encoding)
    assert texts(save(data, "a.txt"))["z"] == texts(save(gzip.compress(data), "a.tsv.gz"))["z"] == "Ménière’s"
    assert texts(save("Ménière’s\r\n".encode(encoding), "note.txt")) == {"note": "Ménière’s\r\n"}


def test_any_other_encoding_can_be_named(save):
    assert texts(save("id,text\na,高血圧\n".encode("shift-jis")), encoding="shift-jis") == {"a": "高血圧"}
    assert "no encoding" in run("code", "ward.csv", "--encoding", "excel", fails=True).error


def test_text_stored_as_bytes_is_coded():
    assert coded(FILES / "binary-text.parquet")["1"] >= {"I10"}
    pd.DataFrame({"id": [b"a"], "text": ["Fièvre.\nGout.".encode()], "codes": [b"M10.9"]}).to_feather("a.feather")
    assert (texts("a.feather"), charts("a.feather")) == ({"a": "Fièvre.\nGout."}, {"a": ["M10.9"]})


def test_a_sheet_can_be_named():
    with pd.ExcelWriter("ward.xlsx") as book:
        for month, text in {"March": "Gout.", "April": "Hypertension."}.items():
            pd.DataFrame({"id": [month], "text": [text]}).to_excel(book, sheet_name=month, index=False)
    assert "--sheet" in run("code", "ward.xlsx", fails=True).error
    assert coded("ward.xlsx", "--sheet", "April") == {"April": {"I10"}}


@pytest.mark.parametrize("command", ["code", "data"])
def test_a_document_is_refused_as_what_it_is(save, command):
    for name in ["a.docx", "a.xlsx"]:
        with zipfile.ZipFile(name, "w") as word:
            word.writestr("word/document.xml", "<w:t>Gout.</w:t>")
        assert "Word" in run(command, name, fails=True).error
    starts = {b"%PDF-1.7\nGout.": "PDF", rb"{\rtf1\ansi Gout.}": "RTF", b"\xd0\xcf\x11\xe0\xa1\xb1": "Word"}
    for start, kind in starts.items():
        for name in [f"a.{kind.lower()}", "a.txt", "a.csv"]:
            assert kind in run(command, save(start, name), fails=True).error


def test_a_fhir_export_gives_notes_with_patients_and_dates(save):
    notes = read_inputs([str(FILES / "document-references.ndjson")], Columns())
    assert [(note.patient_id, note.date) for note in notes] == [("p1", "2026-03-02"), ("p2", "2026-03-02")]
    assert coded(FILES / "document-references.ndjson") == {"d1": {"M10.9"}, "d2": {"I10"}}

    def document(name, text, **fields):
        plain = {"contentType": "text/plain; charset=UTF-16", "data": base64.b64encode(text.encode("utf-16")).decode()}
        content = [{"attachment": {"contentType": "application/pdf", "url": "Binary/1"}}, {"attachment": plain}]
        context = {"encounter": [{"reference": "urn:uuid:e1"}], "period": {"start": "2020-05-01T10:00:00-04:00"}}
        return json.dumps(
            {"resourceType": "DocumentReference", "id": name, "content": content, "context": context} | fields
        )

    lines = [
        document("a", "Low back pain."),
        document("b", "Asthma.", status="entered-in-error"),
        document("c", "Gout."),
    ]
    export = save("\n".join(lines), "DocumentReference.ndjson")
    assert coded(export, "--encounter-column", "encounter_id") == {"e1": {"M54.5", "M10.9"}}


def test_american_dates_split_a_table_unless_they_are_ambiguous(save):
    def table(days):
        return save("text,codes,seen\n" + "".join(f"{day},I10,{day}\n" for day in days))

    days = [f"{month}/{day}/2021" for month in (9, 10) for day in range(5, 15)]
    notes = load_corpus(table(days[::-1]), date_column="seen").notes
    assert set(notes["text"][notes["split"] == "test"]) == set(days[-3:])
    with pytest.raises(UserError, match="month or its day first"):
        load_corpus(table(days[:5]), date_column="seen")


# Options


def test_no_option_of_any_command_is_overridden_by_a_second():
    checked = 0
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if option.opts[0].startswith("--") and not option.multiple and not option.is_flag:
                assert "is given 2 times" in run(name, option.opts[0], "1", option.opts[0], "2", fails=True).error
                checked += 1
    assert checked > 50


# Bad rows


@pytest.mark.parametrize("bad", ["b,Asthma, mild.,J45.20", ",Asthma.,J45.909", "b,{\\rtf1 Asthma.},J45.909", "b"])
def test_a_bad_row_costs_no_other_row(save, bad):
    table = save(f"id,text,codes\na,Gout.,M10.9\n{bad}\nc,Hypertension.,I10\n")
    result = run("code", table, "--format", "jsonl", fails=True)
    assert assigned(result) == {"a": {"M10.9"}, "c": {"I10"}}
    audit = run("audit", table, "--format", "jsonl", fails=True)
    assert [row["note_id"] for row in audit.lines()] == ["a", "c"]
    for said in [result.said, audit.said]:
        assert "ow 3 of ward.csv" in said and "Asthma" not in said


def test_the_rows_before_a_stray_quote_or_a_cut_are_kept(save):
    rows = "id,text\n" + "".join(f"{number},Note {number**9}\n" for number in range(5_000))
    for table in [save(rows + 'x,"Gout.\n'), save(gzip.compress(rows.encode())[:-100], "cut.csv.gz")]:
        notes = list(read_inputs([str(table)], Columns(), set_aside=(bad := [])))
        assert len(notes) > 4_000 and len(bad) == 1 and "Nothing after it was read" in bad[0][1]


def test_a_note_with_a_bad_line_is_not_coded_in_part(save):
    table = save("note_id,line,text\na,1,Denies fever, cough and\na,2, pneumonia.\nb,1,Gout.\n")
    assert [note.note_id for note in read_inputs([str(table)], Columns(), set_aside=[])] == ["b"]


# Python, and tables of our own making


def test_a_dataframe_is_taken_wherever_notes_are():
    frame = pd.DataFrame({"Encounter ID": [7, 8], "Text": ["Gout.", "Hypertension."], "Codes": [["M109"], "I10"]})
    assert charts(frame) == {"7": ["M10.9"], "8": ["I10"]}
    assert [[one["code"] for one in codes] for codes in load_coder().code(frame)] == [["M10.9"], ["I10"]]
    assert evaluate(frame, frame[::-1], resamples=0)["micro_f1"] == 1
    assert "M10.9" in repr(load_coder().explain(frame[:1]))
    audit_corpus(frame, "audited")
    assert "M10.9" in Path("audited/verdicts.jsonl").read_text()


def test_the_review_pages_table_comes_back_as_it_was():
    rows = [
        ["-1", "- Gout.\n- Asthma.", "M10.9;J45.909"],
        ["=2", '\'=Well, "fine"\r\n', ""],
        ["'3", "\t@ Cough", "R05.9"],
    ]
    with Path("reviewed.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = [["note_id", "text", "codes", "reviewed"], *([*map(for_spreadsheet, row), "true"] for row in rows)]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(table)
    assert [
        [note.note_id, note.text, ";".join(note.codes)] for note in load_corpus("reviewed.csv").notes.itertuples()
    ] == rows
    assert f1("reviewed.csv", "reviewed.csv") == 1
    assert len(run("audit", "reviewed.csv", "--format", "jsonl").lines()) == 3


def test_an_exported_split_is_private_and_can_be_coded_and_scored(save, tmp_path):
    source = ROOT / "examples/notes.csv"
    run("data", source, "--export", "test.csv", "--part", "test")
    assert (tmp_path / "test.csv").stat().st_mode & 0o777 == 0o600
    assert list(texts("test.csv").values()) == load_corpus(source).split("test")["text"].tolist()
    predictions = save(run("code", "test.csv", "--format", "jsonl").out, "coded.jsonl")
    assert f1("test.csv", predictions) == evaluate(load_corpus(source), predictions)["micro_f1"] > 0
    assert "--overwrite" in run("data", source, "--export", "test.csv", fails=True).error
    run("data", source, "--export", "test.csv", "--overwrite")
    assert load_corpus("test.csv").fingerprint == load_corpus(source).fingerprint


def test_an_mdace_folder_is_a_private_corpus_with_gold_spans(save, tmp_path):
    (tmp_path / "Inpatient/ICD-10/1.0").mkdir(parents=True)
    marks = [{"begin": 4, "end": 8, "code": "M10.9", "code_system": "ICD-10-CM", "description": "Gout"}]
    save(
        json.dumps({"hadm_id": 5, "notes": [{"note_id": 1, "annotations": marks}]}),
        "Inpatient/ICD-10/1.0/5-ICD-10.json",
    )
    save(
        gzip.compress(b'"ROW_ID","SUBJECT_ID","HADM_ID","TEXT"\n1,2,5,"Has gout."\n3,4,,"Well."\n'), "NOTEEVENTS.csv.gz"
    )
    corpus = load_corpus(tmp_path)
    assert (corpus.name, corpus.public, corpus.examples("train").evidence) == ("mdace", False, [[("M10.9", [(4, 8)])]])
