"""What only a GPU can check."""

from dataclasses import replace

import pytest
import torch

from icd_hier.bench.t5_models import T5Case, random_notes
from icd_hier.kernels.gpu_attention import checked_kernel
from icd_hier.models.pretrained.encoding import encode
from icd_hier.training.devices import best_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_flex_attention_compiles_and_agrees_with_the_table():
    assert checked_kernel(best_device(), 12, 64, torch.bfloat16)


@pytest.mark.parametrize("tokens", [127, 2500])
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
