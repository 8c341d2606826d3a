"""The packed path gives what the model's own forward pass gives."""

import copy

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    VOCABULARY,
    assert_close,
    decoder,
    plain_logits,
    plain_logprobs,
    plain_loss,
    sgd,
    token_rows,
    tokenizer,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from lean_trainer import CausalLM, Learner, UsageError
from lean_trainer.kernels import attention, kernels_for
from lean_trainer.kernels.portable import Kernels
from lean_trainer.objectives.causal_lm.packing import build_pack, grown_pack_tokens, plan_packs

PACKED = ["qwen2", "qwen3", "llama", "mistral", "gemma2", "gpt2", "granite", "qwen3_moe"]


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(Kernels, "chunk_logits", VOCABULARY * 11)
    monkeypatch.setattr(Kernels, "strip_logits", VOCABULARY * 4)


@pytest.mark.parametrize("kind", [*PACKED, "lfm2", "mamba"])
def test_logprobs_and_gradients_equal_the_models_own(kind, caplog):
    model, reference, rows = decoder(kind), decoder(kind), token_rows(7, longest=40)
    rows += [{"input_ids": [3, 4, 5, 6, 7, n, 9, 10]} for n in range(4)]  # segments of one shape
    rows += [rows[0], {"input_ids": rows[0]["input_ids"][:6]}, {"input_ids": [5, 6], "labels": [-100, -100]}]
    learner = Learner(model, optimizer=sgd, micro_batch_tokens=90)
    assert learner.objective.packed == (kind in PACKED)
    assert ("padded path" in caplog.text) == (kind not in PACKED)
    assert_close(learner.logprobs(rows), [plain_logprobs(reference, row) for row in rows])
    assert_close(learner.predict(rows, output="logits"), [plain_logits(reference, row) for row in rows])
    loss = plain_loss(reference, rows)
    loss.backward()
    assert_close(learner.forward_backward(rows)["loss"], loss.item())
    assert_close(gradients(model), gradients(reference))


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "granite", "lfm2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_custom_loss_with_temperature_and_entropy(kind, recompute):
    model, reference = decoder(kind), decoder(kind)
    rows = [row | {"advantage": index - 2.0} for index, row in enumerate(token_rows(5))]
    rows[0]["labels"] = [token if place % 3 else -100 for place, token in enumerate(rows[0]["input_ids"])]
    learner = Learner(model, optimizer=sgd, activation_checkpointing=recompute)

    def loss(logprobs, tokens):
        return -tokens["advantage"] * logprobs - 0.3 * tokens.entropy, {"entropy": tokens.entropy}

    result = learner.forward_backward(rows, loss, normalize="rows", temperature=0.5, entropy=True)
    entropies, total = [], 0
    for row in rows:
        logits = plain_logits(reference, row)[:-1][torch.tensor(row["labels"][1:]) != -100]
        entropies.append(torch.distributions.Categorical(logits=logits / 0.5).entropy())
        total += (-row["advantage"] * plain_logprobs(reference, row, 0.5) - 0.3 * entropies[-1]).sum() / len(rows)
    total.backward()
    assert_close([result["loss"], result["entropy"]], [total.item(), torch.cat(entropies).mean().item()])
    assert_close(learner.logprobs(rows, temperature=0.5, entropy=True)[1], entropies)
    assert_close(gradients(model), gradients(reference), 1e-4)  # these gradients reach 50


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "bert"])  # the last has more layers in its head
def test_the_padded_path_runs_the_head_at_targets_only(kind):
    model, reference, rows, seen = decoder(kind), decoder(kind), token_rows(5), []
    learner = Learner(model, optimizer=sgd)
    model.get_output_embeddings().register_forward_hook(lambda _, __, output: seen.append(output.shape))
    result = learner.forward_backward(rows)
    plain_loss(reference, rows).backward()
    assert_close(gradients(model), gradients(reference))
    # A plain head gives the summed loss itself, and never shows any logits.
    assert seen == [(1, result["weight"], VOCABULARY) if kind == "bert" else (1,)]


def test_a_model_that_mixes_tokens_in_secret_takes_the_padded_path():
    model = decoder("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-9 * output.cumsum(1))
    assert not Learner(model).objective.packed


def test_a_head_with_a_forward_of_its_own_keeps_it():
    model, rows = decoder(), token_rows(3)
    model.lm_head.forward = own = lambda hidden: 2 * hidden @ model.lm_head.weight.T
    assert_close(Learner(model).logprobs(rows), [plain_logprobs(model, row) for row in rows])
    assert model.lm_head.forward is own


def test_a_loss_with_more_than_cross_entropy_is_refused():
    model = decoder()
    usual = model.loss_function
    model.loss_function = lambda logits, **options: (
        usual(logits, **options) + 0.1 * logits.logsumexp(-1).square().mean()
    )
    with pytest.raises(UsageError, match="ModelLoss"):
        Learner(model)


def test_a_row_does_not_feel_its_neighbours():
    learner, rows = Learner(decoder("mistral")), token_rows(4)
    before = learner.logprobs(rows)
    changed = copy.deepcopy(rows)
    changed[2]["input_ids"][-2] += 1
    after = learner.logprobs(changed)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, False, True]


@pytest.mark.parametrize(("dropout", "computed"), [(0.0, 30 + 8 * 2), (0.1, 8 * 32)])
def test_a_prompt_is_computed_once_unless_there_is_dropout(dropout, computed):
    model, seen = decoder(attention_dropout=dropout), {}
    learner = Learner(model, optimizer=sgd)
    model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.update(backbone=inputs[0].shape[1]))
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.update(head=len(inputs[0])))
    prompt = list(range(2, 32))
    learner.forward_backward([{"input_ids": [*prompt, n, 7, 8], "labels": [-100] * 30 + [n, 7, 8]} for n in range(8)])
    assert seen == {"backbone": computed, "head": 8 * 3}


@pytest.mark.parametrize(
    ("prompt", "limit", "computed"),
    [
        (40, None, [40 + 8 * 20]),
        (40, 128, [40 + 4 * 20] * 2),  # the user's limit holds
        (40, 1.3e2, [40 + 4 * 20] * 2),
        (4, None, [4 + 4 * 20] * 2),  # so little is shared that it isn't worth the memory
    ],
)
def test_a_micro_batch_grows_to_compute_a_long_prompt_once(prompt, limit, computed, monkeypatch):
    monkeypatch.setattr(Kernels, "micro_batch_tokens", 128)
    model, reference, seen = decoder(), decoder(), []
    learner = Learner(model, optimizer=sgd, micro_batch_tokens=limit)
    model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    rows = [{"input_ids": [*range(2, 2 + prompt), *[n] * 21], "labels": [-100] * prompt + [n] * 21} for n in range(8)]
    learner.forward_backward(rows)
    plain_loss(reference, rows).backward()
    assert seen == computed
    assert_close(gradients(model), gradients(reference))


def test_a_large_models_micro_batch_does_not_grow():
    qwen_1_5b = transformers.Qwen2Config(hidden_size=1536, intermediate_size=8960, num_hidden_layers=28)
    with torch.device("meta"):
        assert grown_pack_tokens(transformers.Qwen2ForCausalLM(qwen_1_5b)) < Kernels.micro_batch_tokens


def test_a_loss_function_computes_one_chunk_of_logits_only_once():
    learner, flops = Learner(decoder(), optimizer=sgd), []
    for loss in (None, lambda logprobs, tokens: -logprobs):
        with FlopCounterMode(display=False) as counter:
            learner.forward_backward([{"input_ids": list(range(2, 18))}], loss)
        flops.append(counter.get_total_flops())
    assert flops[1] - flops[0] == (15 - 11) * 2 * learner.model.lm_head.weight.numel()  # 15 targets, and chunks of 11


def test_attention_never_sees_more_than_one_row(monkeypatch):
    learner, lengths, stock = Learner(decoder()), [], attention.F.scaled_dot_product_attention

    def spy(query, key, *arguments, **options):
        lengths.append(key.shape[2])
        return stock(query, key, *arguments, **options)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", spy)
    learner.logprobs(token_rows(30))
    assert 0 < max(lengths) < 20


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "gpt2"])
def test_the_callers_model_and_its_sibling_are_unchanged(kind):
    model = decoder(kind).eval()
    sibling = type(model)(model.config)
    ids = torch.tensor([[0, 0, 0, 5, 6, 7, 8], [3, 4, 5, 6, 7, 8, 9]])
    options = {"attention_mask": ids > 0, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    before, logits, name = model.generate(ids, **options), model(ids).logits, sibling.config._attn_implementation
    Learner(model, optimizer=sgd, activation_checkpointing=True).forward_backward(token_rows(3))
    assert torch.equal(model.generate(ids, **options), before)
    assert_close(model(ids).logits, logits)
    assert not model.training
    assert sibling.config._attn_implementation == name


@pytest.mark.parametrize("side", ["left", "right", "flat"])
def test_a_collators_padding_is_stripped(side):
    text = tokenizer()
    text.padding_side = "left" if side == "left" else "right"
    collate = transformers.DataCollatorWithFlattening() if side == "flat" else transformers.DataCollatorForSeq2Seq(text)
    rows = [row | {"note": "not for the model"} for row in token_rows(4)]
    expected = [plain_logprobs(decoder(), row) for row in rows]
    assert_close(Learner(decoder(), objective=CausalLM(collate)).logprobs(rows), expected)


ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12).map(np.array), min_size=1, max_size=10)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(rows=ROWS, budget=st.integers(1, 40), most=st.integers(1, 10), share=st.booleans(), multiple=st.integers(1, 4))
def test_packs_hold_each_row_once_within_their_limits(rows, budget, most, share, multiple):
    plan = plan_packs(rows, share=share, max_tokens=budget, max_rows=most, parts=multiple)
    assert sorted(index for group in plan for index in group) == list(range(len(rows)))
    for group in plan:
        pack, places = build_pack([rows[index] for index in group], share=share, multiple=multiple)
        assert len(group) <= most
        assert len(group) == 1 or len(pack.input_ids) < budget + multiple or len(pack.input_ids) == 2 * multiple
        assert len(pack.input_ids) % multiple == 0
        for index, place in zip(group, places, strict=True):
            assert pack.input_ids[place].tolist() == rows[index].tolist()
            assert pack.position_ids[place].tolist() == list(range(len(place)))


@pytest.mark.parametrize("key_bias", [0.0, 300.0])
def test_short_bf16_attention_is_as_exact_as_its_type_allows(key_bias):
    pack, _ = build_pack(
        [np.arange(40), np.array([*range(25), 0, 0, 0]), np.arange(7, 20), np.arange(8, 21)], share=True
    )
    generator = torch.Generator().manual_seed(0)
    query, key, value, upstream = (torch.randn(69, heads, 16, generator=generator) for heads in (6, 2, 2, 6))

    def results(dtype):
        inputs = [t.bfloat16().to(dtype).requires_grad_() for t in (query, key + key_bias, value)]
        output = kernels_for(torch.device("cpu"), dtype).attention(pack.segments, *inputs, attention.Options(0.25))
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    errors = [(a - b).norm() / b.norm() for a, b in zip(results(torch.bfloat16), results(torch.float32), strict=True)]
    if key_bias:  # it magnifies the rounding of the query's gradient, in SDPA too
        del errors[1]
    assert max(errors) < 0.01
