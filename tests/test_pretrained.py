"""Real pretrained models. They are downloaded once; where that fails, the tests are skipped."""

import json

import pytest
import torch
from conftest import write_mimic

from icd_hier import UserError, load_coder
from icd_hier.data.synthetic import generate_notes
from icd_hier.models.backbones import load_backbone
from icd_hier.reporting.study import Study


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
        study = Study.open("", "synthetic", "quick", ["epochs=2"], out=folder / "out")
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
