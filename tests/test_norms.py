"""The lean RMSNorm stands in only where it gives the model's own results."""

import pytest
import torch
from helpers import assert_close, decoder, plain_loss, randomize, sgd, token_rows
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lean_trainer import Learner
from lean_trainer.kernels.cpu import lean_norms
from lean_trainer.models.overrides import overriding_forwards


class LateEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, rows):
        return self.weight * rows / (rows.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


def test_only_norms_that_compute_the_plain_formula_are_found():
    counts = {kind: len(lean_norms(decoder(kind))) for kind in ("llama", "qwen3", "gemma2", "gpt2")}
    assert counts == {"llama": 5, "qwen3": 9, "gemma2": 0, "gpt2": 0}  # Gemma adds 1 to its weights
    assert not lean_norms(LateEpsilonRMSNorm(8))


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_are_exact_and_the_output_is_rounded_once(frozen):
    norm = randomize(LlamaRMSNorm(24, eps=0.01)).requires_grad_(not frozen)
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randn(1, 3, 7, 24, generator=generator) + 1).transpose(1, 2).requires_grad_()
    upstream, inputs = (torch.randn(rows.shape, generator=generator) + 1).bfloat16(), [rows, norm.weight][: 2 - frozen]
    with overriding_forwards(lean_norms(norm)):
        lean = norm(rows)
    own = norm(rows)
    assert (lean.dtype, own.dtype) == (torch.bfloat16, torch.float32)
    assert ((lean - own).abs() <= own.abs() * 2**-8).all()
    assert_close(torch.autograd.grad(lean, inputs, upstream), torch.autograd.grad(own, inputs, upstream.float()))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_bf16_step_uses_them_and_leaves_the_model_as_it_was(recompute):
    model, reference, rows, types = decoder(), decoder(), token_rows(8), set()
    learner = Learner(model, optimizer=sgd, precision="bf16", activation_checkpointing=recompute)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    learner.forward_backward(rows)
    plain_loss(reference, rows).backward()
    got, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, reference))
    assert (got - expected).norm() < 0.02 * expected.norm()
    assert types == {torch.bfloat16}
    assert not any("forward" in vars(module) for module in model.modules())
