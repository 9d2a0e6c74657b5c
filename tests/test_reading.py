"""The coder's first stage: sections, sentences, and who and whether, in any layout."""

import csv
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icd_hier.evidence.read.layouts import LAYOUTS, agreement
from icd_hier.evidence.read.reader import read

LINES = Path(__file__).with_name("reading_cases.txt").read_text(encoding="utf-8").splitlines()
CASES = [line for line in LINES if not line.startswith("//")]
NOTE = """OFFICE VISIT

CHIEF COMPLAINT

Sore knee.

HISTORY OF PRESENT ILLNESS

She has a history of gout and psoriasis. She denies fever, chills, night sweats, weight loss or any injury to the knee.

ALLERGIES

Sulfa (hives).

FAMILY HISTORY

Lupus and osteoporosis.

PHYSICAL EXAM

• Musculoskeletal: Warm, swollen left knee, without any redness or breaks in the skin.

ASSESSMENT AND PLAN

1. Knee effusion, probable gout.
- Medical Reasoning: The film taken this morning shows no evidence of fracture or of a loose body in the joint.
- Medical Treatment: Naproxen, which can cause ulcers.

2. Chronic kidney disease stage 2.
- Medical Treatment: Continue lisinopril.

INSTRUCTIONS

Call if you get a fever."""


def tokens(document):
    return [token for sentence in document.sentences for token in sentence.tokens]


def outline(text):
    return [(part.section, part.label, " ".join(token.text for token in part.tokens)) for part in read(text).sentences]


def unmarked(case):
    """A case's text, and what is expected at each marked place."""
    text, expected = "", {}
    for index, part in enumerate(
        re.split(r"\{(.*?)\}", case.replace("\\n", "\n").replace("\\r", "\r").replace("\\t", "\t"))
    ):
        if index % 2:
            part, _, wanted = part.partition("=")
            expected[len(text)] = wanted or "affirmed"
        text += part
    return text, expected


def found_at(document, place, wanted):
    for sentence in document.sentences:
        for token in sentence.tokens:
            if token.start <= place < token.end:
                if wanted.startswith("@"):
                    return f"@{sentence.section}"
                return token.time if token.context == "affirmed" and token.time != "present" else token.context
    return "left out"


@pytest.mark.parametrize("case", CASES)
def test_each_marked_word_is_read_as_labelled(case):
    text, expected = unmarked(case)
    document = read(text)
    assert expected
    assert {place: found_at(document, place, wanted) for place, wanted in expected.items()} == expected


def test_headings_and_labels_are_left_out_but_a_problem_is_not():
    text = "Discharge Summary\nHospital Course:\n# HTN: stable\nDischarge Diagnosis:\nPrimary:\nLaceration of scalp, subsequent encounter"
    assert outline(text) == [
        ("hospital course", "", "htn : stable"),
        ("final diagnosis", "primary", "laceration of scalp , subsequent encounter"),
    ]
    assert read(text).headings == ["discharge summary", "hospital course", "discharge diagnosis"]


def test_a_label_does_not_reach_the_next_problem():
    text = "ASSESSMENT\n\nGout.\n• Medical Reasoning: Flaring.\n\nAsthma.\n• Medical Reasoning: Quiet."
    for layout in (text, " ".join(text.split())):
        assert [label for _, label, _ in outline(layout)] == ["", "medical reasoning"] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_note_is_read_alike_in_every_layout(layout):
    assert set(agreement([NOTE], LAYOUTS[layout]).values()) == {1.0}
    rewritten = LAYOUTS[layout](NOTE)
    assert all(rewritten[token.start : token.end].lower() == token.text for token in tokens(read(rewritten)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_real_visits_are_read_alike_in_every_layout(layout, open_data):
    with open_data("outpatient.csv").open(encoding="utf-8", newline="") as file:
        notes = [row["text"] for row in csv.DictReader(file)][::4]
    floor = 0.96 if layout == "one line, upper case" else 0.99
    assert min(agreement(notes, LAYOUTS[layout]).values()) >= floor


@pytest.mark.parametrize(
    ("language", "text", "word", "context"),
    [
        ("es", "No presenta fiebre, tos ni disnea, pero sí dolor.", "tos", "denied"),
        ("es", "No presenta fiebre, tos ni disnea, pero sí dolor.", "dolor", "affirmed"),
        ("es", "Madre con cáncer de mama.", "cancer", "family"),
        ("es", "Linfoma no Hodgkin.", "hodgkin", "affirmed"),
        ("es", "No se puede descartar tuberculosis.", "tuberculosis", "uncertain"),
        ("fr", "No fever.", "fever", "affirmed"),
    ],
)
def test_each_language_has_its_own_cues(language, text, word, context):
    assert [token.context for token in tokens(read(text, language)) if token.text == word] == [context]


PIECES = [
    *"no yes not denies if mother has history of negative resolved vaccine gout Asthma PLAN Assessment Lungs S A 1 2 2009".split(),
    *"FAMILY HISTORY|Allergies|Problem 1|<p>|</td><td>|<li>|<!--|&amp;|&#39;|&#0;|[x]|[ ]|(-)|_x000D_|\\n|**|İ|²".split(
        "|"
    ),
    *":,.;-#•?|()+☐☒\n\r\t",
    *[" "] * 20,
]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.text(max_size=60))
def test_any_text_gives_tokens_in_order_within_it(text):
    document = read(text)
    edges = [edge for token in tokens(document) for edge in (token.start, token.end)]
    assert edges == sorted(edges) and all(0 <= edge <= len(text) for edge in edges)
    assert all(sentence.tokens for sentence in document.sentences)


def lines_run(text):
    """A count of the work done, which unlike a time is the same on every machine."""
    count, tracer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        read(text)
    finally:
        sys.settrace(tracer)
    return count


@pytest.mark.parametrize(
    "unit", ["gout, ", "no fever, ", "if ", "( no ", "strep negative ", "flu vaccine ", "a: no ", "of\n"]
)
def test_work_grows_linearly_with_one_endless_sentence(unit):
    read(unit)
    assert lines_run(unit * 1200) < 5 * lines_run(unit * 300)
