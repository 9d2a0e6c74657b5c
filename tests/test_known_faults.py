"""Faults that users of similar tools have reported: a test for each."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, write_table

from icd_hier import UserError, evaluate, load_coder, load_corpus, train_coder
from icd_hier.bench.reading import write_mimic
from icd_hier.core.coder import Examples, Task
from icd_hier.core.settings import Profile
from icd_hier.data import mimic
from icd_hier.data.corpus import Corpus
from icd_hier.data.labels import LabelSettings, LabelSpace
from icd_hier.data.synthetic import generate_notes
from icd_hier.data.tables import read_rows
from icd_hier.icd.hierarchy import path
from icd_hier.models.seq2seq.t5 import Seq2SeqCoder, Seq2SeqSettings
from icd_hier.training.devices import autocast

CODES = ["E11", "E11.9", "D51.9"]
NOTES = Examples(["diabetes", "diabetes mellitus", "low B12"] * 2, [[code] for code in CODES] * 2, list("abcdef"))


def mimic_folder(folder, diagnoses, summaries=((1, "Text"),), procedures=()):
    """One admission, from its codes with their versions, and its summaries with their places."""
    for name, rows in {"diagnoses": diagnoses, "procedures": procedures}.items():
        table = [{"hadm_id": 1, "seq_num": i, "icd_code": code, "icd_version": v} for i, (code, v) in enumerate(rows)]
        if table:
            write_table(folder / f"hosp/{name}_icd.csv", table)
    rows = [{"note_id": seq, "subject_id": 1, "hadm_id": 1, "note_seq": seq, "text": text} for seq, text in summaries]
    write_table(folder / "note/discharge.csv", rows)
    return load_corpus(folder)


def t5(folder, **changes):
    settings = Profile.load("test").replace(max_tokens=600, **changes).read(Seq2SeqSettings)
    return Seq2SeqCoder.fit(Task(NOTES, NOTES, CODES, "en", 0, folder, folder), settings)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))
    changes = ["window=last", "max_tokens=12", "letters_only=true"]
    train_coder("t5", load_corpus(ROOT / "examples/notes.csv"), tmp_path / "model", "test", changes)
    return tmp_path / "model"


def test_codes_are_not_read_as_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("codes\n0016070\n0E00\n0117\n")
    assert [row["codes"] for _, row in read_rows(tmp_path / "a.csv", [["codes"]])] == ["0016070", "0E00", "0117"]
    assert mimic_folder(tmp_path, [("I10", 10)], procedures=[("0016070", 10)]).notes["procedures"][0] == ["0016070"]


def test_a_repeated_diagnosis_counts_once(tmp_path):
    corpus = mimic_folder(tmp_path, [("I10", 10)] * 10)
    assert corpus.counts() == {"I10": 1}
    with pytest.raises(UserError, match="No code is in 2"):
        LabelSpace.fit(corpus, LabelSettings(min_count=2, count_test_notes=True))


def test_icd_9_rows_and_procedures_are_set_aside_and_counted(tmp_path):
    corpus = mimic_folder(tmp_path, [("I10", 10), ("4139", 9), ("V707", 9)], procedures=[("0DTJ4ZZ", 10)])
    assert corpus.counts() == {"I10": 1} and sorted(corpus.set_aside.values()) == [1, 2]
    assert "0DTJ4ZZ" in LabelSpace.fit(corpus, LabelSettings(procedures=True, count_test_notes=True)).codes


def test_a_code_with_no_title_loads_has_a_place_and_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("text,codes\nA fall,T81.4XXA w19.xxx\n")
    unlisted = load_corpus(tmp_path / "a.csv").summary()["codes_not_in_release"]
    assert [(code, path(code, "official")[0]) for code in unlisted] == [("T81.4XXA", "19"), ("W19.XXX", "20")]


def test_of_several_summaries_the_last_is_kept(tmp_path):
    assert mimic_folder(tmp_path, [("I10", 10)], [(10, "Final"), (9, "Draft")]).notes["text"].tolist() == ["Final"]


def test_a_tie_at_rank_50_does_not_depend_on_the_row_order():
    notes = pd.DataFrame({"codes": [[f"E{number}"] for number in range(10, 70)], "split": "train"})
    first, second = (LabelSpace.fit(Corpus("", rows), LabelSettings(top_codes=50)) for rows in (notes, notes[::-1]))
    assert first.codes == second.codes and len(first.codes) == 50


def test_split_sizes_are_printed_and_near_the_request(tmp_path):
    generate_notes(500)[["patient_id", "text", "codes"]].to_parquet(tmp_path / "a.parquet")
    corpus = load_corpus(tmp_path / "a.parquet")
    assert list(corpus.shares().values()) == pytest.approx([0.73, 0.11, 0.16], abs=0.02)
    assert "% train" in corpus.describe() and corpus.notes.groupby("patient_id")["split"].nunique().max() == 1


def test_a_split_of_another_release_is_counted_both_ways(tmp_path, capsys):
    write_table(tmp_path / "a.csv", [{"note_id": name, "text": name, "codes": "I10"} for name in "abcd"])
    write_table(tmp_path / "split.csv", [{"note_id": name, "split": "test"} for name in "ayz"])
    load_corpus(tmp_path / "a.csv", split_file=tmp_path / "split.csv")
    assert "3 notes missing from the split file; 2 ids in the split file" in capsys.readouterr().err


def test_labels_and_predictions_do_not_follow_the_hash_seed(icd_hier):
    for seed in "12":
        icd_hier("train", "caml", "--profile", "test", "--out", seed, PYTHONHASHSEED=seed, ICD_HIER_RUNS=f"runs{seed}")
    first, second = (load_coder(icd_hier.folder / seed) for seed in "12")
    assert first.labels.codes == second.labels.codes and first.code("Gout", top=9) == second.code("Gout", top=9)


def test_padding_does_not_change_a_notes_scores(coder):
    texts = ["diabetes " * (tokens - len(coder.reader.head) - 1) for tokens in (127, 128, 129)]
    beside = coder.predict([*texts, "mellitus " * 500]).dense(CODES)[:3]
    np.testing.assert_allclose(beside, [coder.predict([text]).dense(CODES)[0] for text in texts], atol=1e-5)


def test_codes_are_no_tokens_and_stay_apart(coder):
    assert coder.reader.tokenizer.get_vocab_size() == 2000 and len(coder.network.writer.outputs) == len(CODES) + 1
    assert len(set(coder.predict(["B12"]).probability)) == len(CODES)


def test_a_table_with_more_rows_than_the_tokenizer_is_unchanged_and_reloads(coder, tmp_path, monkeypatch):
    # tests/test_pretrained.py does the same with the real t5-small.
    coder.save(tmp_path)
    backbone = type(coder.network.backbone).from_pretrained(tmp_path / "backbone")
    backbone.resize_token_embeddings(2028, mean_resizing=False)
    backbone.save_pretrained(tmp_path / "backbone")
    monkeypatch.setattr("icd_hier.models.seq2seq.t5.load_tokenizer", lambda name: coder.reader.tokenizer)
    tuned = t5(tmp_path / "run", backbone=str(tmp_path / "backbone"), freeze_encoder=True, prefix="")
    assert torch.equal(tuned.network.backbone.shared.weight.cpu(), backbone.shared.weight)
    tuned.save(tmp_path / "run")
    loaded = Seq2SeqCoder.load(tmp_path / "run", tuned.settings)
    np.testing.assert_allclose(*(model.predict(NOTES.texts).probability for model in (loaded, tuned)), atol=1e-6)


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, True), (False, False)])
def test_automatic_precision_is_never_fp16(monkeypatch, has_bf16, expected):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(torch, "autocast", lambda _, dtype, enabled: asked.append((dtype, enabled)) or torch.no_grad())
    with autocast("auto", torch.device("cuda")):
        assert asked == [(torch.bfloat16, expected)]


def test_training_that_turns_nan_stops_and_keeps_its_checkpoint(tmp_path):
    with pytest.raises(UserError, match="no longer a number"):
        t5(tmp_path, learning_rate=1e20, batch_size=1, checkpoint_seconds=0)
    assert (tmp_path / "checkpoint.safetensors").exists()


def test_dropout_gives_a_variance_and_the_mode_is_restored(coder, tmp_path):
    variance = coder.predict_with_dropout(NOTES.texts[:1], passes=8).variance
    assert 0 < variance.min() <= variance.max() <= 0.25 and not any(m.training for m in coder.network.modules())
    still = t5(tmp_path, dropout=0.0)
    assert still.predict_with_dropout(NOTES.texts[:1], passes=8).variance.max() < 1e-12
    for module in still.network.backbone.encoder.modules():
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.5
    assert still.predict_with_dropout(NOTES.texts[:1], passes=8).variance.max() > 1e-8


def test_under_stop_the_written_codes_are_assigned_and_t5_hi_reads_t5s_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))
    corpus, changes = load_corpus(ROOT / "examples/notes.csv"), ["decoding=stop", "freeze_encoder=true", "epochs=1"]
    for name in ["t5", "t5-hi"]:
        train_coder(name, corpus, tmp_path / name, "test", changes)
    assert len([*tmp_path.rglob("*.sqlite")]) == 1
    model, texts = load_coder(tmp_path / "t5-hi"), corpus.notes["text"].tolist()[:6]
    model.coder.network.writer.outputs.data[-1] = 0  # so that it writes some codes before it stops
    model = replace(model, decision=replace(model.decision, threshold=2))
    scores = model.scores(texts)
    assert 0 < scores.written.sum() < len(scores.written)
    for passes in (0, 3):
        assigned = [{entry["code"] for entry in note if entry["assigned"]} for note in model.code(texts, passes=passes)]
        assert assigned == list(map(set, scores.lists(scores.written)))
    assert len(model.code(texts, hierarchical=True)) == len(texts)


def test_missing_or_partial_weights_are_an_error(saved):
    weights = saved / "backbone/model.safetensors"
    for damage in [lambda: weights.write_bytes(weights.read_bytes()[:-8]), weights.unlink]:
        damage()
        with pytest.raises(UserError, match="missing or incomplete"):
            load_coder(saved)


def test_a_moved_model_codes_with_its_own_cleaning_and_truncation(saved, tmp_path):
    shutil.rmtree(tmp_path / "runs")
    moved, ending = load_coder(shutil.move(saved, tmp_path / "elsewhere")), "acute pain of the left knee " * 2
    assert (
        moved.code(f"Pneumonia. {ending.upper()} 12!", top=3) == moved.code(ending, top=3) != moved.code("gout", top=3)
    )


def test_macro_f1_is_the_mean_of_the_gold_codes_own():
    assert evaluate([["A00", "B00"], ["A00"]], [["A00", "B00"], ["B00"]])["macro_f1"] == pytest.approx(0.667, abs=1e-3)


def test_offsets_slice_the_original_text():
    text = "Café owner.\r\nÉtat stable.\r\nKnown hypertension."
    [span] = json.loads(json.dumps(load_coder().code(text)))[0]["evidence"]
    assert text[span["start"] : span["end"]] == span["text"] == "hypertension"


def test_loading_mimic_streams(tmp_path, monkeypatch):
    # 160 MB of notes whose admissions have no ICD-10 code. `icd-hier bench reading` measures the full size.
    import pyarrow

    notes = generate_notes(10)
    unused = pd.DataFrame(
        {"note_id": range(1600), "patient_id": 0, "text": "word " * 20_000, "codes": [["I10"]] * 1600}
    )
    write_mimic(pd.concat([notes, unused], ignore_index=True), tmp_path / "all")
    write_mimic(notes, tmp_path / "few")
    shutil.copy(tmp_path / "all/note/discharge.csv.gz", tmp_path / "few/note")
    sizes, blocks = [], mimic._blocks
    monkeypatch.setattr(
        mimic, "_blocks", lambda *table: (sizes.append(b.memory_usage(deep=True).sum()) or b for b in blocks(*table))
    )
    before = pyarrow.total_allocated_bytes()
    corpus = load_corpus(tmp_path / "few")
    assert len(corpus) == 10 and max(sizes) < 20e6 < sum(sizes) and pyarrow.total_allocated_bytes() - before < 20e6
