"""What only a GPU can check."""

from dataclasses import replace

import pytest
import torch

from icd_hier.bench.t5_models import T5Case, random_notes
from icd_hier.core.coder import Examples, Task
from icd_hier.core.settings import Profile
from icd_hier.kernels.gpu_attention import checked_kernel, dense_attention
from icd_hier.models.pretrained.encoding import encode
from icd_hier.models.seq2seq.t5 import Seq2SeqCoder, Seq2SeqSettings
from icd_hier.models.word.recurrent import BothWays
from icd_hier.training.devices import autocast, best_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_flex_attention_compiles_and_agrees_with_the_table():
    assert checked_kernel(best_device(), 12, 64, torch.bfloat16)


@pytest.mark.parametrize("tokens", [20, 127, 129, 2500])
def test_the_encoder_and_its_gradients_match_the_stock_model(tokens):
    case = T5Case("t5-small", tokens)
    ours, stock, inputs = case.ours("paper").network.backbone.encoder, case.stock().encoder, case.inputs(2)
    outputs = torch.stack(encode(ours, inputs.tolist())), stock(inputs).last_hidden_state
    torch.testing.assert_close(*outputs, atol=1e-2, rtol=1e-2)
    tables = [model.block[0].layer[0].SelfAttention.relative_attention_bias.weight for model in (ours, stock)]
    mine, expected = (
        torch.autograd.grad(out.sin().sum(), table)[0] for out, table in zip(outputs, tables, strict=True)
    )
    assert (mine - expected).norm() < 0.02 * expected.norm()


def test_dropout_gives_a_variance():
    coder = replace(T5Case("t5-small", 600).ours("paper"), steps=2)
    assert coder.predict_with_dropout(random_notes(2, 600), passes=4).variance.min() > 0


def test_the_position_bias_gradient_is_summed_in_fp32():
    torch.manual_seed(0)
    tensors = (torch.randn(3, 8, 2500, 64, device="cuda") / 2).bfloat16()
    bias, upstream = torch.randn(8, 4999, device="cuda", requires_grad=True), torch.randn(8, 2500, 64, device="cuda")
    mixed, exact = (
        torch.autograd.grad((dense_attention(*tensors.to(dtype).requires_grad_(), bias) * upstream).sum(), bias)[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert (mixed - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("backbone", ["tiny-t5", "tiny-bart"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_generator_trains_stops_samples_and_reloads(tmp_path, backbone, frozen):
    notes = Examples(
        ["diabetes", "pneumonia " * 30, "gout"] * 2, [["E11.9"], ["J18.9", "E11.9"], []] * 2, list("abcdef")
    )
    changes = {"backbone": backbone, "freeze_encoder": frozen, "decoding": "stop", "precision": "auto", "int8": "on"}
    settings = Profile.load("test").replace(**changes).read(Seq2SeqSettings)
    coder = Seq2SeqCoder.fit(Task(notes, notes, ["E11.9", "J18.9"], "en", 0, tmp_path, tmp_path), settings)
    scores, sampled = coder.predict(notes.texts), coder.predict_with_dropout(notes.texts, passes=4)
    assert sampled.variance.max() > 0 and sampled.written.sum() == scores.written.sum()
    coder.save(tmp_path)
    again = Seq2SeqCoder.load(tmp_path, settings).predict(notes.texts)
    assert again.dense(coder.codes) == pytest.approx(scores.dense(coder.codes), abs=1e-3)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_keeps_gradients_too_small_for_fp16(kind):
    layer, vectors = BothWays(kind, 100, 64, final_only=False).cuda(), torch.randn(90, 100, device="cuda")

    def gradient(precision):
        with autocast(precision, vectors.device):
            states = torch.cat(layer(vectors, [60, 30]))
        return torch.autograd.grad(1e-9 * states.float().sum(), layer.forwards.weight_ih_l0)[0]

    mixed, exact = gradient("bf16"), gradient("fp32")
    assert (mixed - exact).norm() < 0.02 * exact.norm()
