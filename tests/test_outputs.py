"""What `code` and `audit` write, and where. The commands run in this process."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pytest
from conftest import write_table
from typer.testing import CliRunner

from icd_hier import UserError
from icd_hier.app.outputs import Destination
from icd_hier.cli.main import app

COMMANDS = pytest.mark.parametrize("command", ["code", "audit"])


@pytest.fixture(autouse=True)
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))
    rows = [
        {"note_id": "0007", "text": "Seen today. Known gout in May. Home.", "codes": "M10.9", "Ward": "=1+1"},
        {"note_id": "-2", "text": "Left knee pain.", "codes": "M25.561", "Ward": "04"},
    ]
    write_table(Path("ward.csv"), rows)
    return rows


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def files():
    return sorted(path.as_posix() for path in Path().rglob("*"))


def records(workbook):
    names, *rows = openpyxl.load_workbook(workbook).worksheets[0].values
    return [dict(zip(names, row, strict=True)) for row in rows]


@COMMANDS
def test_a_workbook_and_a_csv_file_hold_all_that_a_reviewer_needs(command):
    for name in ["out.xlsx", "out.csv"]:
        assert run(command, "ward.csv", "--keep", "Ward", "--out", name).exit_code == 0
        assert Path(name).stat().st_mode & 0o077 == 0
    sheet, plain = records("out.xlsx"), list(csv.DictReader(io.StringIO(Path("out.csv").read_text())))
    assert [(row["note_id"], row["Ward"]) for row in sheet] == [("0007", "=1+1"), ("-2", "04")]
    assert [(row["note_id"], row["Ward"]) for row in plain] == [("0007", "'=1+1"), ("'-2", "04")]
    for gout in [sheet[0], plain[0]]:
        assert (gout["title"], gout["sentence"]) == ("Gout, unspecified", "Known gout in May") and gout["reason"]
    assert command == "code" or sheet[1]["replacement_title"] == "Pain in left knee"
    assert files() == ["out.csv", "out.xlsx", "ward.csv"]


def test_a_workbook_goes_down_a_pipe_and_never_to_a_terminal(icd_hier, monkeypatch):
    process = icd_hier.start("code", "ward.csv", "--format", "xlsx")
    with process:
        assert [row["code"] for row in records(io.BytesIO(process.stdout.buffer.read()))] == ["M10.9", "M25.562"]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with pytest.raises(UserError, match="terminal"):
        Destination.checked("xlsx", None)


def test_without_a_folder_an_audit_writes_nothing(llm):
    assert run("audit", "ward.csv", "--missing").exit_code == 0 and files() == ["ward.csv"]
    assert run("audit", "ward.csv", "--missing", "--endpoint", llm.url).exit_code == 0
    assert files() == ["runs", "runs/icd_hier", "runs/icd_hier/.gitignore", "ward.csv"]


def test_the_users_columns_are_no_part_of_a_stored_audit():
    assert run("audit", "ward.csv", "--out", "audit").exit_code == 0
    again = run("audit", "ward.csv", "--out", "audit", "--keep", "Ward", "--format", "jsonl")
    assert [json.loads(line)["columns"] for line in again.stdout.splitlines()] == [{"Ward": "=1+1"}, {"Ward": "04"}]


@COMMANDS
@pytest.mark.parametrize("name", ["out.csv", "out.html", "out.xlsx"])
def test_a_bad_row_is_listed_and_costs_no_good_one(export, command, name):
    write_table(Path("ward.csv"), [export[0], export[0] | {"note_id": ""}, export[1]])
    result = run(command, "ward.csv", "--out", name)
    assert isinstance(result.exception, UserError) and "Row 3 of ward.csv" in result.stderr
    if name == "out.xlsx":
        written = str([list(sheet.values) for sheet in openpyxl.load_workbook(name)])
    else:
        written = Path(name).read_text()
    assert "M10.9" in written and "M25.562" in written and ("Row 3 of ward.csv" in written or name == "out.csv")


def test_a_file_that_cannot_be_read_costs_none_before_it():
    write_table(Path("other.csv"), [{"weight": 70, "height": 170}])
    result = run("code", "ward.csv", "other.csv", "--out", "out.xlsx")
    assert isinstance(result.exception, UserError) and len(records("out.xlsx")) == 2


@COMMANDS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "ward.csv/out.xlsx"], "Cannot write"),
        (["--out", "ward.csv/out"], "Cannot write"),
        (["--out", "./ward.csv"], "would be overwritten"),
        (["--out", "out.xlsx", "--format", "csv"], "Change one"),
        (["--keep", "Ward"], "no place for --keep"),
        (["--keep", "Bed", "--format", "csv"], "(?i)bed"),
    ],
)
def test_a_mistake_about_the_output_is_reported_before_the_work(monkeypatch, command, options, message):
    monkeypatch.setattr("icd_hier.models.evidence.EvidenceCoder.coding", None)
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, [command, "ward.csv", *options], catch_exceptions=False)
    assert files() == ["ward.csv"]
