import math
from collections import Counter

import pytest
import torch
from helpers import (
    VOCABULARY,
    assert_close,
    decoder,
    plain_logits,
    randomize,
    token_rows,
)

from lean_trainer import Learner, UsageError
from lean_trainer.kernels import cpu
from lean_trainer.kernels.portable import DecodingLinear, Kernels
from lean_trainer.models import add_lora
from lean_trainer.rl import LocalSampler, SamplingSettings
from lean_trainer.sampling import local
from lean_trainer.sampling.linears import fuse_linears
from lean_trainer.sampling.protocol import Request, SingleTurn

KINDS = ["qwen2", "qwen3", "mistral", "gemma2", "granite", "gpt2", "qwen3_moe", "lfm2", "mamba"]
PROMPTS = [row["input_ids"] for row in token_rows(4)] + [[9]]
STOPS = tuple(range(1, 14))


@pytest.fixture(autouse=True)
def keys_fill_several_blocks(monkeypatch):
    monkeypatch.setattr(cpu, "KEY_BLOCK", 5)


def loaded(model, **options):
    learner, sampler = Learner(model), LocalSampler(model, **options)
    sampler.load_weights(learner.named_weights())
    return learner, sampler


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_output_equals_generate(kind):
    settings = SamplingSettings(max_new_tokens=12, temperature=0, stop_token_ids=STOPS)
    groups = loaded(decoder(kind))[1].sample(PROMPTS, settings, range(5))
    reference = decoder(kind).eval()
    for prompt, (completion,) in zip(PROMPTS, groups, strict=True):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": list(STOPS), "pad_token_id": 0}
        expected = reference.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        assert completion.token_ids == expected
        assert completion.finished == (expected[-1] in STOPS)


@pytest.mark.parametrize(
    ("kind", "portable", "max_rows"),
    [
        *((kind, False, 7) for kind in KINDS),  # with refills
        *((kind, False, 256) for kind in ("qwen3", "lfm2")),
        *(("gemma2", portable, 2) for portable in (False, True)),  # fewer rows than a group
        ("qwen3", True, 256),
        ("gemma2", True, 7),
    ],
)
def test_logprobs_equal_the_trainers(kind, portable, max_rows, monkeypatch):
    if portable:
        monkeypatch.setattr(local, "kernels_for", Kernels)
    learner, sampler = loaded(decoder(kind), max_rows=max_rows)
    settings = SamplingSettings(group_size=3, max_new_tokens=20, temperature=0.5, stop_token_ids=STOPS)
    pairs = [
        (p, c) for p, group in zip(PROMPTS, sampler.sample(PROMPTS, settings, range(5)), strict=True) for c in group
    ]
    rows = [{"input_ids": p + c.token_ids, "labels": [-100] * len(p) + c.token_ids} for p, c in pairs]
    assert_close([torch.tensor(c.logprobs) for _, c in pairs], learner.logprobs(rows, temperature=0.5))
    assert len({len(c.token_ids) for _, c in pairs}) > 2
    assert not any(token in STOPS for _, c in pairs for token in c.token_ids[:-1])


def test_a_completion_depends_on_its_seed_and_not_on_its_batch():
    settings = SamplingSettings(group_size=4, max_new_tokens=40, stop_token_ids=(1, 2, 3, 4))

    def tokens(sampler, prompts, seeds):
        return [[c.token_ids for c in group] for group in sampler.sample(prompts, settings, seeds)]

    together = tokens(loaded(decoder())[1], PROMPTS, range(5))
    one_by_one = loaded(decoder(), max_rows=4)[1]
    assert tokens(one_by_one, PROMPTS[::-1], range(4, -1, -1)) == together[::-1]
    assert tokens(one_by_one, PROMPTS[:1], [9]) != together[:1]


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
def test_samples_follow_the_softmax_whatever_the_generation_config_says(kind):
    model, draws = decoder(kind), 4000
    model.generation_config.update(top_k=1, do_sample=True, repetition_penalty=5.0)
    expected = (plain_logits(model, {"input_ids": PROMPTS[0]})[-1] / 0.7).softmax(-1) * draws
    settings = SamplingSettings(group_size=draws, max_new_tokens=1, temperature=0.7)
    counts = Counter(c.token_ids[0] for c in loaded(model)[1].sample(PROMPTS[:1], settings, [0])[0])
    chi_squared = sum((counts[token] - count) ** 2 / count for token, count in enumerate(expected.tolist()))
    assert chi_squared < VOCABULARY + 4 * math.sqrt(2 * VOCABULARY)


def test_missing_weights_are_refused():
    model = decoder()
    sampler = LocalSampler(model)
    with pytest.raises(UsageError, match="no weights yet"):
        sampler.sample([[1]], SamplingSettings(), [0])
    with pytest.raises(UsageError, match=r"lack lm_head\.weight"):
        sampler.load_weights(list(Learner(model).named_weights())[:-1])


def test_a_subclass_that_overrides_only_the_protocols_methods_gets_their_calls():
    calls = []

    class Own(LocalSampler):
        def load_weights(self, named_tensors):
            calls.append("load_weights")
            super().load_weights(named_tensors)

        def sample(self, *arguments):
            calls.append("sample")
            return super().sample(*arguments)

    sampler, dialogue = Own(model := decoder()), SingleTurn()
    sampler.sync(Learner(model))
    sampler.converse([Request([9], 0, 2, [7])], SamplingSettings(), dialogue, 2)
    assert calls == ["load_weights", "sample"] and list(dialogue.completions) == [7]


def test_merged_weights_replace_an_adapter_that_was_kept_apart():
    def logprobs(sampler):
        return sampler.sample([[9]], SamplingSettings(max_new_tokens=1, temperature=0), [0])[0][0].logprobs

    learner, plain = Learner(model := randomize(add_lora(decoder(), 2))), Learner(decoder(seed=1))
    sampler, fresh = (LocalSampler(model, dtype=torch.bfloat16) for _ in range(2))
    sampler.sync(learner)
    with_adapter = logprobs(sampler)
    for each in (sampler, fresh):
        each.load_weights(plain.named_weights())
    assert logprobs(sampler) == logprobs(fresh) != with_adapter
    sampler.sync(learner)
    assert logprobs(sampler) == with_adapter


def test_new_weights_reach_layers_large_enough_to_be_prepacked():
    sampler = loaded(decoder(intermediate_size=2048))[1]
    learner = Learner(decoder(intermediate_size=2048, seed=1))
    sampler.load_weights(learner.named_weights())
    ((completion,),) = sampler.sample([[9]], SamplingSettings(max_new_tokens=5), [0])
    assert_close([torch.tensor(completion.logprobs)], learner.logprobs([{"input_ids": [9, *completion.token_ids]}]))


def test_fused_layers_give_their_own_products_in_any_order_and_for_any_input():
    fused, plain = (decoder("qwen2").requires_grad_(False).model.layers[0].self_attn for _ in range(2))
    fuse_linears(fused, DecodingLinear)
    first, second = torch.randn(2, 3, plain.q_proj.in_features)
    for name, rows in (("k_proj", first), ("q_proj", first), ("v_proj", second), ("v_proj", second), ("k_proj", first)):
        assert_close(getattr(fused, name)(rows), getattr(plain, name)(rows))


def test_a_layer_that_is_kept_in_fp32_is_not_fused_with_its_half_precision_siblings():
    attention = decoder("qwen2").requires_grad_(False).model.layers[0].self_attn.bfloat16()
    attention.k_proj.float()
    fuse_linears(attention, DecodingLinear)
    assert [layer.weight.dtype for layer in (attention.q_proj, attention.k_proj)] == [torch.bfloat16, torch.float32]


def test_new_weights_reach_every_layer_that_shares_one():
    fused, plain = (decoder("qwen2").requires_grad_(False) for _ in range(2))
    for first, second in (model.model.layers for model in (fused, plain)):
        second.self_attn.q_proj.weight = first.self_attn.q_proj.weight
    fuse_linears(fused, DecodingLinear)
    for parameter in (*fused.parameters(), *plain.parameters()):
        parameter.mul_(2)
    assert_close(*(plain_logits(model, {"input_ids": PROMPTS[0]}) for model in (fused, plain)), 1e-4)
