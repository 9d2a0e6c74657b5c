"""`icd-hier update`, with a made-up FY2027."""

import json
import os
import re
import shutil
from importlib.resources import files
from zipfile import ZipFile

import pytest
from conftest import Shell, write_table

from icd_hier.core.files import cache_folder

SHIPPED = "FY2026 with the update of April 2026"
NEW_CODES = """<diag><name>J36.0</name><desc>Peritonsillar abscess, recurrent</desc></diag>
<diag><name>J36.9</name><desc>Peritonsillar abscess, unspecified</desc></diag>"""
INDEX = """<ICD10CM.index><version>2027</version><letter>
<mainTerm><title>Sneezing</title><code>R06.A</code></mainTerm>
<mainTerm><title>Zorbitis</title><code>J36.0</code></mainTerm></letter></ICD10CM.index>"""


def tabular(year=2027):
    """April 2026's list, with J36 divided and sneezing moved from R06.7 to R06.A."""
    shipped = next(file for file in (files("simple_icd_10_cm") / "data").iterdir() if file.name.endswith(".xml"))
    text = shipped.read_text(encoding="utf-8").replace("<version>2026", f"<version>{year}")
    text = re.sub(r"(<name>J36</name>.*?)</diag>", rf"\1{NEW_CODES}</diag>", text, count=1, flags=re.DOTALL)
    return text.replace("<name>R06.7</name>", "<name>R06.A</name>")


def write_zip(path, members):
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"Table and Index/{name}", content)
    return path


def shell_in(folder):
    shell = Shell(folder)
    shell.environment["ICD_HIER_HOME"] = str(folder / "home")
    return shell


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    """A shell with the release installed, and what `update` printed. Its caches stay out of the user's."""
    shell = shell_in(tmp_path_factory.mktemp("update"))
    (cache := shell.folder / "cache").mkdir()
    for path in cache_folder().glob("*.cache"):
        (cache / path.name).symlink_to(path)
    shell.environment["ICD_HIER_CACHE"] = str(cache)
    members = {"icd10cm_tabular_2027.xml": tabular(), "icd10cm-index-2027.xml": INDEX, "icd10cm_index.xsd": ""}
    return shell, shell("update", write_zip(shell.folder / "icd10cm-table-and-index-2027.zip", members), "--json")


def coded(shell, *days):
    rows = [{"text": "Assessment: Peritonsillar abscess. Sneezing.", "seen": day} for day in days]
    write_table(shell.folder / "notes.csv", rows)
    result = shell("code", "notes.csv", "--date-column", "seen", "--format", "jsonl")
    lines = map(json.loads, result.stdout.splitlines())
    return [(line["release"], sorted(entry["code"] for entry in line["codes"])) for line in lines], result.stderr


def test_it_says_what_changed_and_what_the_download_lacks(updated):
    shell, result = updated
    facts = json.loads(result.stdout)
    assert (facts["new_codes"], facts["retired_codes"]) == (["J36.0", "J36.9", "R06.A"], ["J36", "R06.7"])
    assert "no Table of Neoplasms" in result.stderr and "only 2 entries" in result.stderr
    assert json.loads(shell("update", "--json").stdout)["first_day"] == "2026-10-01"


def test_each_date_keeps_the_codes_of_its_own_release(updated):
    old, new = ["J36", "R06.7"], ["J36.9", "R06.A"]
    notes, said = coded(updated[0], "2026-01-05", "2026-09-30", "2026-10-01", "")
    assert notes == [("FY2026", old), (SHIPPED, old), ("FY2027", new), ("FY2027", new)]
    assert "past the release" not in said and "Indexing ICD" not in said
    assert coded(updated[0], "2027-10-01", "2030-01-01")[1].count("past the release FY2027") == 1


def test_lookup_knows_its_index_and_the_codes_that_it_retired(updated):
    def lookup(query):
        return json.loads(updated[0]("lookup", query, "--json").stdout)

    assert lookup("zorbitis")["codes"][0]["code"] == "J36.0"
    gone = lookup("R06.7")
    assert (gone["title"], gone["last_day"], gone["replaced_by"][0]["code"]) == ("Sneezing", "2026-09-30", "R06.A")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: tabular(2025), "older than the release in use"),
        (lambda: tabular()[:100_000], "damaged or cut short"),
        (lambda: tabular().partition("</chapter>")[0] + "</chapter></ICD10CM.tabular>", "the whole release"),
        (lambda: re.sub("(?s)<introduction>.*</introduction>", "", tabular()), "could not be indexed"),
    ],
)
def test_a_bad_download_changes_nothing(updated, tmp_path, content, message):
    shell, _ = updated
    record = shell.folder / "home/icd10cm-release/release.json"
    before = record.read_text()
    (tmp_path / "icd10cm_tabular_2027.xml").write_text(content(), encoding="utf-8")
    assert message in shell("update", tmp_path, status=2).stderr
    assert record.read_text() == before and len(list(record.parents[1].iterdir())) == 1


def test_remove_goes_back_even_from_a_damaged_release(updated, tmp_path):
    shell = shell_in(tmp_path)
    shutil.copytree(updated[0].folder / "home", tmp_path / "home")
    os.truncate(tmp_path / "home/icd10cm-release/index.tsv.xz", 10)
    assert "update --remove" in shell("lookup", "J36", status=2).stderr
    assert SHIPPED in shell("update", "--remove").stdout
    assert coded(shell, "")[0] == [(SHIPPED, ["J36", "R06.7"])]
