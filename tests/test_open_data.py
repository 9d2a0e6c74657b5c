"""The readers, on the real tables of CodiEsp and of the MIMIC-IV demo."""

import shutil

import pandas as pd
import pytest
from conftest import write_summaries

from icd_hier import load_corpus


def test_codiesp_has_the_published_sizes_and_its_evidence_is_in_the_text(open_data, monkeypatch):
    monkeypatch.setenv("ICD_HIER_DATA", str(open_data("codiesp.zip").parent))
    english, spanish = load_corpus("codiesp"), load_corpus("codiesp-es")
    assert english.summary()["splits"] == {"train": 425, "val": 75, "test": 250}
    assert (english.counts("train", "val").total(), english.counts("test").total()) == (5639, 2677)
    assert english.notes["split"].equals(spanish.notes["split"])
    fevers = [
        note.text[slice(*mention["spans"][0])].lower()
        for note in spanish.notes.itertuples()
        for mention in note.evidence
        if mention["code"] == "R50.9"
    ]
    assert sum("fiebre" in quote or "febr" in quote for quote in fevers) > 0.9 * len(fevers) > 0


@pytest.fixture
def demo(open_data, tmp_path):
    """The demo's tables, with a generated note for each admission."""
    hosp = shutil.copytree(
        open_data("mimic-iv-demo/hosp"), tmp_path / "mimiciv/2.2/hosp", copy_function=shutil.copyfile
    )
    hosp.chmod(0o755)
    admissions = pd.read_csv(hosp / "admissions.csv.gz", dtype=str)
    write_summaries(
        tmp_path, [(row.subject_id, row.hadm_id, f'Summary, "number" {row.Index}') for row in admissions.itertuples()]
    )
    return tmp_path, pd.read_csv(hosp / "diagnoses_icd.csv.gz", dtype={"icd_code": str, "hadm_id": str})


def test_mimic_agrees_with_a_plain_pandas_reading(demo):
    folder, diagnoses = demo
    corpus = load_corpus(folder)
    charts = (
        diagnoses.query("icd_version == 10")
        .sort_values("seq_num")
        .groupby("hadm_id")["icd_code"]
        .agg(lambda codes: list(dict.fromkeys(codes)))
    )
    assert {
        note.admission_id: [code.replace(".", "") for code in note.codes] for note in corpus.notes.itertuples()
    } == charts.to_dict()
    assert corpus.set_aside["ICD-9 diagnoses"] == 4506 - 2313
    assert corpus.summary()["codes_not_in_release"] and not corpus.public
    assert corpus.notes.groupby("patient_id")["split"].nunique().max() == 1
    assert list(corpus.shares().values()) == pytest.approx([0.73, 0.11, 0.16], abs=0.02)


def test_a_published_split_of_another_release_is_counted_both_ways(demo, capsys):
    folder, _ = demo
    notes = load_corpus(folder).notes
    ids = [*notes["admission_id"][5:].astype(int), 1, 2]
    pd.DataFrame({"_id": ids, "split": [*notes["split"][5:], "test", "test"]}).to_feather(folder / "split.feather")
    assert len(load_corpus(folder, split_file=folder / "split.feather")) == len(notes) - 5
    assert "5 notes missing from the split file; 2 ids in the split file that match no note" in capsys.readouterr().err
