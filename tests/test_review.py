"""The review page in a real browser, and the whole loop: an export in, decisions, and a table that trains a model."""

import csv
import io
import json
import os
import shutil

import pytest
from conftest import ROOT, write_table
from playwright.sync_api import expect, sync_playwright

from icd_hier import load_coder, load_corpus
from icd_hier.reporting.review_page import review_page

# It starts as a formula does, has a character that JavaScript counts twice, and would end a script or load a picture.
AWKWARD = '=1+1 🙂🙂 </script><img src="x.png"> <!--<script>--> "Seen" today.\r\nLeft knee pain. No pneumonia.\r\nHypertension. Asthma.'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The review page is tested in Chromium: put it on PATH.")
    expect.set_options(timeout=30_000)  # a busy machine is no failure
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Open some HTML from a file. The test fails if a page asks for anything else, or logs an error."""
    context, files, asked, errors = browser.new_context(viewport={"width": 1400, "height": 800}), set(), set(), []
    context.on("request", lambda request: asked.add(request.url))
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def opened(html, name="review.html", before=""):
        (path := tmp_path / name).write_text(html, encoding="utf-8")
        files.add(path.as_uri())
        page = context.new_page()
        page.add_init_script(before)
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert asked == files and not errors


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def find(page, key, query, code):
    """Open the search with `key`, and take its best match, which must be `code`."""
    press(page, key)
    page.keyboard.insert_text(query)
    expect(page.locator("#matches [aria-selected=true] .code")).to_have_text(code)
    press(page, "Enter")
    expect(page.locator("#finder")).to_be_hidden()


def export(page, path):
    with page.expect_download() as download:
        press(page, "e")
    download.value.save_as(path)
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))


def chart(page):
    return page.locator("#outcome").inner_text().partition(": ")[2]


def suggestion(text, code, words, probability=0.6, assigned=True, review=True):
    evidence = [{"start": (start := text.index(words)), "end": start + len(words), "text": words}]
    return {"code": code, "probability": probability, "assigned": assigned, "review": review, "evidence": evidence}


def coded(*notes, **options):
    return "".join(review_page(notes, kind="code", **options))


LONG = "Cough.\n" + "Nothing more to report.\n" * 200 + "Asthma. Fever."
CODES = [
    suggestion(LONG, "R05.9", "Cough", 0.99, review=False),
    suggestion(LONG, "J45.909", "Asthma"),
    suggestion(LONG, "R50.9", "Fever", 0.3, assigned=False),
]
ONE = ("a", LONG, CODES)


def test_the_loop_from_an_export_to_a_trained_model(icd_hier, visit):
    usual = list(csv.DictReader((ROOT / "examples/notes.csv").read_text().splitlines()))
    wrong = {"note_id": "@knee", "patient_id": "p99", "text": AWKWARD, "codes": "I10;M25.561;J18.9"}
    write_table(icd_hier.folder / "export.csv", [*usual, wrong])
    page = visit(icd_hier("audit", "export.csv", "--format", "html").stdout)
    expect(page.locator("#notice")).to_contain_text("Not validated for billing")
    expect(page.locator("#note-id")).to_have_text("@knee")  # last in the file, and the most doubtful
    assert page.locator("#text").text_content() == AWKWARD and not page.locator("img").count()
    assert "Left knee pain" in page.locator("mark").all_text_contents()
    expect(page.locator("[data-code='M25.561'] .name")).to_have_text("charted M25.561, better M25.562")

    press(page, "d", "e")
    expect(page.locator("#message")).to_contain_text("Nothing to export")  # two codes are still open
    press(
        page, "a", "u", "r", "b", "a"
    )  # accept the pneumonia and think again; the other knee; the asthma that was missed
    find(page, "n", "ckd stage 2", "N18.2")
    assert chart(page) == "I10 M25.562 J45.909 N18.2"
    press(page, "f")
    page.reload()
    assert chart(page) == "N18.2 I10 M25.562 J45.909"
    press(page, "u")  # even a reload does not cost the steps
    assert chart(page) == "I10 M25.562 J45.909 N18.2"
    find(page, "c", "n1831", "N18.31")
    press(page, "k", "k", "k", "f", "d")
    expect(page.locator("#progress-text")).to_have_text(f"1 of {len(usual) + 1} notes reviewed")

    for _ in usual[1:]:
        while page.locator("#to-decide").inner_text() != "Ready":
            press(page, "a")
        press(page, "d")
    unfinished = page.locator("#note-id").inner_text()
    press(page, "r")  # a decision does not make a note reviewed
    stored = page.evaluate("JSON.stringify({...localStorage})")
    assert "M25.562" in stored and not [word for word in ["knee", "ypertension", "p99", "n01"] if word in stored]

    table = icd_hier.folder / "reviewed.csv"
    rows = {row["note_id"]: row for row in export(page, table)}
    assert rows.keys() == {row["note_id"] for row in usual} - {unfinished} | {"'@knee"}
    assert (rows["'@knee"]["text"], rows["'@knee"]["codes"]) == (f"'{AWKWARD}", "M25.562;I10;J45.909;N18.31")
    back = load_corpus(table).notes.set_index("note_id").loc["@knee"]
    assert (back["text"], back["patient_id"], back["codes"][0]) == (AWKWARD, "p99", "M25.562")

    icd_hier("train", "evidence", "--corpus", table, "--out", "trained")
    icd_hier("calibrate", "--corpus", table, "--precision", 0.7, "--out", "calibrated")
    assert "J18.9" in {found["code"] for found in load_coder(icd_hier.folder / "trained").code("Pneumonia.")}
    scores = json.loads(icd_hier("evaluate", "--gold", table, "--predictions", "export.csv", "--json").stdout)
    assert 0.7 < scores["micro_f1"] < 1 and scores["notes_without_predictions"] == 0  # the charts, against their review
    again = map(json.loads, icd_hier("audit", table, "--format", "jsonl").stdout.splitlines())
    assert {row["code"]: row["outcome"] for row in again if row["note_id"] == "@knee"}["M25.562"] == "supported"

    page = visit(icd_hier("code", table, "--model", "calibrated", "--format", "html").stdout, "coded.html")
    expect(page.locator("#progress-text")).to_have_text(f"0 of {len(usual)} notes reviewed")
    expect(page.locator("#legend [data-status=sure]")).to_be_enabled()  # calibration has spared the reviewer some


def test_a_code_leads_to_its_words_and_back_and_looks_differ_without_colour(visit):
    page = visit(coded(ONE))
    cough, asthma = page.locator("mark").first, page.locator("mark").nth(1)
    expect(asthma).to_be_in_viewport()  # the page opens on the first doubt
    expect(cough).not_to_be_in_viewport()
    press(page, "ArrowUp")
    expect(cough).to_be_in_viewport()
    page.locator("mark").last.click()
    expect(page.locator(".card[aria-current=true]")).to_have_attribute("data-code", "R50.9")
    lines = page.locator("mark").evaluate_all("marks => marks.map(mark => getComputedStyle(mark).borderBottomStyle)")
    assert lines == ["solid", "dashed", "dotted"] and len(set(page.locator(".card .sign").all_inner_texts())) == 3
    press(page, "Shift+A")
    assert chart(page) == "R05.9 J45.909"  # a suggestion is never taken in bulk


def test_the_worklist_is_searched_and_filtered_and_lists_what_was_set_aside(visit):
    sure = [(f"s{number}", "Cough.", CODES[:1]) for number in range(250)]
    page = visit(
        coded(*sure, ("long", LONG, CODES), ("bare", "Well.", []), set_aside=[("Row 9", "It has <b>no</b> text.")])
    )
    ids = page.locator(".row > b")
    assert ids.all_inner_texts()[:3] == ["bare", "long", "s0"] and ids.count() < 250
    page.locator("#set-aside summary").click()
    expect(page.locator("#set-aside li")).to_have_text("Row 9It has <b>no</b> text.")
    for query, found in [("ASTHMA fever", ["long"]), ("j45909", ["long"]), ("zebra", []), ("s249", ["s249"])]:
        press(page, "Escape", "Escape", "/")
        page.keyboard.insert_text(query)
        expect(ids).to_have_text(found)
    press(page, "Enter", "d")
    page.locator("#search").clear()
    page.locator("#show").select_option("done")
    expect(ids).to_have_text(["s249"])
    page.locator("#show").select_option("open")
    page.locator("#legend [data-status=doubtful]").click()
    expect(ids).to_have_text(["long"])


def test_the_search_offers_the_codes_of_each_notes_date_and_the_export_keeps_what_is_known(visit, tmp_path):
    page = visit(
        coded(
            ("old", "Cough.", [], {"date": "2020-01-01", "split": "test", "procedures": ["0DTJ4ZZ"]}),
            ("new", "Well.", []),
        )
    )
    find(page, "n", "cough", "R05")
    press(page, "d")
    for query, code in [
        ("cough", "R05.9"),
        ("high blood pressure", "I10"),
        ("copd", "J44.9"),
        ("heart attack", "I21.9"),
        ("left hip fracture", "S72.002A"),
    ]:
        find(page, "n", query, code)
        press(page, "r")
    row = {"note_id": "old", "text": "Cough.", "codes": "R05;0DTJ4ZZ", "date": "2020-01-01", "reviewed": "true"}
    assert export(page, tmp_path / "one.csv") == [row | {"split": "test"}]
    press(page, "d")
    assert export(page, tmp_path / "two.csv") == [
        row,
        row | {"note_id": "new", "text": "Well.", "codes": "", "date": ""},
    ]


def test_decisions_reach_another_tab_of_the_same_page_and_no_other_page(visit):
    first, second = visit(coded(ONE)), visit(coded(ONE))
    press(first, "r", "d")
    expect(second.locator("#progress-text")).to_have_text("1 of 1 note reviewed")
    other = visit(coded(("a", f"{LONG} Worse today.", CODES)))  # the same file, id and codes
    expect(other.locator("#progress-text")).to_have_text("0 of 1 note reviewed")
    assert chart(other) == "R05.9 J45.909"


FULL = (
    "for (let size = 1 << 23, n = 0; size; ) try { localStorage.setItem(n++, 'x'.repeat(size)) } catch { size >>= 1 }"
)
BLOCKED = "Object.defineProperty(window, 'localStorage', { get() { throw new DOMException('', 'SecurityError') } })"


@pytest.mark.parametrize(("before", "cause"), [(FULL, "full"), (BLOCKED, "blocked")], ids=["full", "blocked"])
def test_storage_that_fails_is_said_and_the_work_can_still_be_exported(visit, tmp_path, before, cause):
    page = visit(coded(ONE), before=before)
    press(page, "r", "d")
    expect(page.get_by_role("alert")).to_contain_text(f"storage is {cause}")
    assert [row["codes"] for row in export(page, tmp_path / "reviewed.csv")] == ["R05.9"]


def test_on_a_phone_the_words_and_their_code_are_in_sight_together(visit):
    page = visit(coded(ONE))
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator(".row").click()
    for part in [page.locator("mark.chosen"), page.get_by_role("button", name="Reject"), page.locator("#finish")]:
        expect(part).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("button", name="Reject").click()
    page.locator("#finish").click()
    page.locator("#back").click()
    expect(page.locator(".row")).to_contain_text("Reviewed")
