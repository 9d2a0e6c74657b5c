"""Every study at toy size, on a private corpus whose text and ids are marked."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, Shell, write_mimic

from icd_hier.data.synthetic import generate_notes
from icd_hier.models.registry import registry

MARKER = "zqxmarker"
COMMAND = ["reproduce", "--corpus", "mimic", "--profile", "test"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("reproduce"))
    notes = generate_notes(60)
    marked = {column: MARKER + notes[column] for column in ["note_id", "patient_id"]}
    # A marker for each code, so that a model finds them worth learning.
    markers = notes["codes"].map(lambda codes: "".join(f" {MARKER}{code.replace('.', '')}" for code in codes))
    write_mimic(shell.folder / "mimic", notes.assign(text=notes["text"] + f" {MARKER}" + markers, **marked))
    return shell, shell(*COMMAND, PYTHONHASHSEED="1"), shell.folder / "results/mimic-iv-test"


def tables(folder):
    return {path.name: path.read_text() for path in folder.glob("*.csv")}


def trained(result):
    return re.findall(r"^Run \d+ of \d+: (.*)", result.stderr, flags=re.MULTILINE)


def test_every_exhibit_is_written_and_on_the_page(first):
    _, result, out = first
    assert result.stdout.strip() == str(out / "index.html")
    page = (out / "index.html").read_text()
    expected = [f"thesis_table_{n}.{suffix}" for n in range(1, 9) for suffix in ["csv", "md", "tex"]]
    expected += [f"thesis_figure_{n}.{suffix}" for n in range(1, 14) for suffix in ["csv", "png", "pdf"]]
    expected += [
        f"thesis_{name}.csv" for name in ["loss_alone", "search", "matched_volume", "tradeoff", "error_detection"]
    ]
    expected += ["coder_scores.csv", "coder_hierarchy.csv", "coder_reliability.png", "leaderboard.csv"]
    expected += ["notebooks/10_data.ipynb"]
    expected += [f"clinicalbert_table_{n}.tex" for n in range(1, 7)] + ["clinicalbert_figure_1.png"]
    expected += [f"evidence_figure_{n}.png" for n in range(1, 5)] + ["evidence_judge.csv", "evidence_same_labels.csv"]
    for name in expected:
        assert (out / name).stat().st_size and f'href="{name}"' in page, name
    assert "12 of the 12 values match" in page
    assert "argmax form are identical to those of plain T5, and those of the expected form are different" in page


def test_the_page_opens_with_each_papers_claims(first):
    opening = (first[2] / "index.html").read_text().partition("<nav>")[0]
    assert opening.count('class="claims"') == 3 and all(name in opening for name in ["Halmstad", "Verma", "Abu Dayeh"])
    verdicts = re.findall(r'<b class="[\w-]+">(.*?)</b>', opening)
    assert len(verdicts) > 15 and set(verdicts) <= {"held", "not held", "inconclusive", "not testable here"}


def test_every_model_is_on_the_leaderboard(first):
    assert {model.label for model in registry().values()} <= set(pd.read_csv(first[2] / "leaderboard.csv")["Model"])


def test_a_dry_run_lists_just_the_runs_that_were_trained(first):
    shell, _, _ = first
    *lines, total = shell(*COMMAND, "--dry-run").stdout.splitlines()
    assert {line.split()[1] for line in lines} == {"cached"} and total.startswith(f"{len(lines)} of {len(lines)}")
    assert {line.split()[2] for line in lines} == {spec.parent.name for spec in shell.folder.glob("runs/*/*/spec.json")}


def test_a_model_from_outside_is_compared_with_each_of_ours(first, tmp_path):
    shell, _, _ = first
    shutil.copy(ROOT / "examples/my_model.py", shell.folder)
    runs = shutil.copytree(shell.folder / "runs", tmp_path / "runs")
    own = ["--only", "leaderboard", "--model", "my_model:BayesCoder", "--out", tmp_path / "out"]
    [label] = trained(shell(*COMMAND, *own, ICD_HIER_RUNS=str(runs)))
    board, paired = (pd.read_csv(tmp_path / f"out/{name}.csv") for name in ["leaderboard", "leaderboard_yours"])
    assert set(paired["Your model"]) == {label} == set(board["Model"]) - set(paired["Against"])


def test_a_study_runs_alone_with_plain_papermill(tmp_path):
    notes = generate_notes(40).drop_duplicates("patient_id")[:12]
    notes.assign(codes=notes["codes"].map(" ".join))[["note_id", "text", "codes"]].to_csv(tmp_path / "notes.csv")
    notes[["note_id"]].assign(split=["train"] * 3 + ["val"] * 4 + ["test"] * 5).to_csv(tmp_path / "split.csv")
    given = {"corpus": "notes.csv", "split": "split.csv", "profile": "test", "overrides": "epochs=1 prefix='A b:'"}
    command = [Path(sys.executable).with_name("papermill"), ROOT / "nbs/studies/10_data.ipynb", "executed.ipynb"]
    command += [part for name, value in given.items() for part in ["-p", name, value]]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "3 / 4 / 5" in (tmp_path / "results/notes-test/thesis_table_2.csv").read_text()


def test_each_study_says_what_it_costs_and_links_to_the_next():
    studies = sorted(ROOT.glob("nbs/studies/*.ipynb"))
    for study, following in zip(studies, [*(path.name for path in studies[1:]), "../index.ipynb"], strict=True):
        opening, *_, closing = ("".join(cell["source"]) for cell in json.loads(study.read_text())["cells"])
        assert re.search(r"downloads .* takes .*\d+ (seconds|minutes?)", opening) and f"]({following})" in closing


def test_no_text_or_id_leaves_the_runs(first):
    shell, result, out = first
    assert MARKER not in result.stdout + result.stderr
    assert len(list(out.glob("notebooks/*.ipynb"))) == len(list(ROOT.glob("nbs/studies/*.ipynb")))
    assert not [path for path in out.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]
    assert (shell.folder / "runs/icd_hier").stat().st_mode & 0o077 == 0


def test_the_same_seed_gives_the_same_tables(first, tmp_path):
    shell, _, out = first
    again = shell(
        *COMMAND,
        "--only",
        "uncertainty",
        "--only",
        "evaluation",
        "--out",
        tmp_path / "out",
        PYTHONHASHSEED="2",
        ICD_HIER_RUNS=str(tmp_path),
    )
    assert trained(again) and "thesis_table_5.csv" in tables(tmp_path / "out")
    assert tables(tmp_path / "out").items() <= tables(out).items()


def test_only_a_change_to_a_models_code_retrains_it(first, tmp_path):
    shell, _, _ = first
    for folder in ["icd_hier", "nbs", "resources"]:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "settings.ini", tmp_path)

    def after_editing(module, old, new):
        file = tmp_path / "icd_hier" / module
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        return trained(shell(*COMMAND, "--only", "distance_loss", "--out", tmp_path / "out", PYTHONPATH=str(tmp_path)))

    assert after_editing("experiments/arms.py", "#D55E00", "#AA0000") == []
    retrained = after_editing("icd/loss.py", "clamp(min=-30)", "clamp(min=-31)")
    assert len(retrained) == 4 and "T5" not in retrained


def test_several_seeds_on_synthetic_notes_are_labelled_so(icd_hier):
    icd_hier(
        "reproduce", "--profile", "test", "--only", "evaluation", "--only", "uncertainty", "--seeds", 2, "--out", "out"
    )
    captions = [json.loads(path.read_text())["caption"] for path in (icd_hier.folder / "out").glob("*.json")]
    page = (icd_hier.folder / "out/index.html").read_text()
    assert set(re.findall(r'<b class="[\w-]+">(.*?)</b>', page)) == {"not testable here"}
    assert captions and all("2 seeds" in caption and "Synthetic" in caption for caption in captions)


def test_notes_that_name_no_code_still_give_the_coder_studies(icd_hier):
    notes = generate_notes(40)
    write_mimic(icd_hier.folder / "mimic", notes.assign(text="Summary number " + notes.index.astype(str)))
    assert "stays the default" in icd_hier(*COMMAND, "--only", "evidence", "--only", "decisions", "--out", "out").stderr
    assert "Never a candidate,100.0%" in (icd_hier.folder / "out/coder_recall.csv").read_text()


def test_a_mistake_inside_a_study_is_one_message_and_leaves_nothing_stale(first, tmp_path):
    shell, _, out = first
    shutil.copytree(out, tmp_path / "out")
    result = shell(*COMMAND, "--only", "distance_loss", "--set", "min_count=999", "--out", tmp_path / "out", status=2)
    assert result.stderr.splitlines()[-1].startswith("Error: No code is in 999") and "Traceback" not in result.stderr
    assert not list((tmp_path / "out").glob("thesis_figure_7.*"))
    assert "thesis_table_5" not in (tmp_path / "out/index.html").read_text()
