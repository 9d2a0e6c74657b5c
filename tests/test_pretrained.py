"""Real pretrained models. They are downloaded once; where that fails, the tests are skipped."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import write_mimic
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from icd_hier import UserError, load_coder
from icd_hier.app.study import Study
from icd_hier.data.synthetic import generate_notes
from icd_hier.models.pretrained.backbones import load_backbone


def pretrained(name):
    try:
        return load_backbone(name, dropout=0.1)
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    stock, folder = pretrained("google-t5/t5-small"), tmp_path_factory.mktemp("quick")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICD_HIER_RUNS", str(folder))
        study = Study.open("", "synthetic", "quick", ["epochs=2", "synthetic_notes=300"], out=folder / "out")
        t5, baseline = study.arm("t5"), study.arm("frequency")
        study.train(t5, baseline)
        return t5, baseline, stock


def test_t5_beats_the_most_frequent_codes_by_a_paired_test(quick):
    t5, baseline, _ = quick
    assert (t5.metrics["micro_f1"] - baseline.metrics["micro_f1"]).interval[0] > 0


def test_a_saved_t5_keeps_its_pretrained_rows_and_its_scores(quick):
    t5, _, stock = quick
    model = t5.runs[0].coder()
    assert torch.equal(model.network.backbone.shared.weight.cpu(), stock.shared.weight)
    texts, stored = t5.corpus.split("test")["text"].tolist(), t5.runs[0].scores("test")
    beside_a_long_note = model.predict([texts[0], " ".join(texts)])
    first = slice(len(stored.entries(0)))
    for scores in [model.predict(texts[:1]), beside_a_long_note]:
        assert scores.probability[first] == pytest.approx(stored.probability[first], abs=1e-4)


def test_a_saved_t5_gives_the_scores_of_the_stock_class(quick):
    t5, _, _ = quick
    coder, text = t5.runs[0].coder(), " ".join(t5.corpus.split("test")["text"][:4])
    stock = AutoModelForSeq2SeqLM.from_pretrained(t5.runs[0].folder / "coder/backbone")
    rows, tokens = coder.network.writer.cpu(), torch.tensor(coder.reader.notes([text]))
    output = stock(tokens, decoder_inputs_embeds=rows.inputs[None, -1:], output_hidden_states=True)
    expected = (rows.outputs @ output.decoder_hidden_states[-1][0, 0]).softmax(-1)[:-1].tolist()
    for precision, tolerance in [("fp32", 1e-4), ("bf16", 0.02)]:
        first_step = replace(t5.runs[0].coder(), steps=1, settings=replace(coder.settings, precision=precision))
        assert first_step.predict([text]).dense(coder.codes)[0] == pytest.approx(expected, abs=tolerance)


def test_a_first_download_brings_the_vocabulary(icd_hier):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        words = AutoConfig.from_pretrained(name).vocab_size
    except OSError as error:
        pytest.skip(str(error))
    arguments = ["train", "bert", "--profile", "test", "--set", f"encoder={name}", "--set", "max_steps=1"]
    icd_hier(*arguments, "--out", "model", HF_HUB_CACHE=str(icd_hier.folder / "empty"))
    [saved] = icd_hier.folder.glob("model/**/tokenizer.json")
    assert Tokenizer.from_file(str(saved)).get_vocab_size() == words


def test_a_model_that_cannot_be_fetched_says_what_to_fetch_and_where(icd_hier):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(icd_hier.folder), "HF_HUB_CACHE": str(icd_hier.folder)}
    message = icd_hier("train", "t5", "--out", "model", status=2, **offline).stderr.splitlines()[-1]
    assert "hf download google-t5/t5-small" in message and "--set backbone=FOLDER" in message


def test_the_paper_profile_takes_real_steps_with_t5_base_on_a_mimic_folder(icd_hier):
    stock = pretrained("google-t5/t5-base")
    write_mimic(icd_hier.folder / "mimic", generate_notes(40))
    changes = ["--set", "max_steps=2", "--set", "min_count=4"]
    icd_hier("train", "t5-hi", "--corpus", "mimic", "--profile", "paper", "--out", "model", *changes)
    [history] = icd_hier.folder.glob("runs/icd_hier/t5-hi-*/history.json")
    assert [parts["distance"] > 0 for parts in json.loads(history.read_text())["losses"]] == [True, True]
    tuned = load_coder(icd_hier.folder / "model").coder.network.backbone.cpu()
    assert len(tuned.decoder.block) == 12
    assert not torch.equal(*(model.encoder.block[0].layer[0].SelfAttention.q.weight for model in (tuned, stock)))
