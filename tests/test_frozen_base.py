"""The base under an adapter: its type in memory, its one copy on disk, 4 bits, and the sampler that follows it."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    assert_close,
    batches_of,
    decoder,
    plain_logits,
    plain_logprobs,
    plain_train,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from safetensors.torch import load_file
from test_models import in_a_folder, on_ranks, saved, slow, train  # noqa: F401 - a fixture

from lean_trainer import Learner, SingleDevice, TrainConfig, Trainer, UsageError, load_model
from lean_trainer.models import add_lora
from lean_trainer.rl import GRPOConfig, GRPOTrainer
from lean_trainer.sampling import LocalSampler, SamplingSettings

ROWS = token_rows(9)
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}  # bitsandbytes' blocks have 64 weights


def fit(layout, folder, steps, callbacks=(), base=None):
    config = TrainConfig(
        output_dir=str(folder), precision="bf16", batch_size=3, lr=0.01, max_steps=steps, save_every=1, keep_last=3
    )
    model = add_lora(base or decoder().bfloat16(), 2)
    trainer = Trainer(model, config, train_data=ROWS, strategy=LAYOUTS[layout][1](), callbacks=callbacks)
    trainer.fit()
    held = {name: trainer.strategy.local_weight(name).dtype for name in dict(model.named_parameters())}
    return held, {name: trainer.strategy.weight(name).clone() for name in held}


def frozen_files(folder):
    return sorted(Path(folder).glob("checkpoints/step-*/frozen-*.safetensors"))


@pytest.mark.parametrize("layout", ["single", "dp2", *map(slow, ("ddp2", "fsdp2", "cp2", "zero0", "zero2", "zero3"))])
def test_a_bf16_base_stays_bf16_and_is_written_once(layout, tmp_path):
    on_ranks(layout, fit, tmp_path / "broken", 2)
    held, resumed = on_ranks(layout, fit, tmp_path / "broken", 4)[0]
    assert {("lora_" in name, dtype) for name, dtype in held.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert_close(resumed, on_ranks(layout, fit, tmp_path / "whole", 4)[0][1], 0)

    files = frozen_files(tmp_path / "broken")
    assert len(files) == 3 and len({file.stat().st_ino for file in files}) == 1
    assert {tensor.dtype for tensor in load_file(files[0]).values()} == {torch.bfloat16}
    assert all("lora_" in name for name in load_file(files[0].with_name("state-00000.safetensors")))


def test_a_bf16_base_gives_pefts_gradient():
    plain, model = (add_lora(decoder().bfloat16(), 2) for _ in range(2))
    for each in (plain, model):
        for name, parameter in each.named_parameters():
            if "lora_B" in name:
                parameter.data = torch.linspace(-0.1, 0.1, parameter.numel()).view_as(parameter)
    loss = -torch.cat([plain_logprobs(plain.float(), row) for row in ROWS]).mean()
    loss.backward()
    assert Learner(model, optimizer=sgd, precision="bf16").forward_backward(ROWS)["loss"] == pytest.approx(
        loss.item(), rel=3e-3
    )
    actual, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (model, plain)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_each_checkpoint_opens_by_itself():
    _, expected = fit("single", "run", 3)
    shutil.copytree("run/checkpoints/step-000003", "copy")
    shutil.rmtree("run/checkpoints/step-000001")
    shutil.rmtree("run/checkpoints/step-000002")
    for path in ("copy", "run/checkpoints/step-000003"):
        learner = Learner(add_lora(decoder(seed=5).bfloat16(), 2), precision="bf16")
        learner.load(path)
        assert_close(weights(learner.model), expected, 0)


def test_a_damaged_base_is_repaired_from_the_model(caplog):
    fit("single", "run", 2)
    with frozen_files("run")[0].open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(50))
    with pytest.raises(UsageError, match="No checkpoint is whole"):
        fit("single", "run", 4, base=decoder(seed=5).bfloat16())
    assert_close(fit("single", "run", 4)[1], fit("single", "whole", 4)[1], 0)
    assert "written again" in caplog.text


def test_a_frozen_weight_that_a_callback_changes_is_written_again():
    def nudge(trainer, record):
        if record["step"] == 2:
            trainer.model.get_input_embeddings().weight.data[3] += 1

    fit("single", "run", 3, [nudge])
    first, second, third = frozen_files("run")
    assert second.samefile(third) and first.read_bytes() != second.read_bytes()


def test_without_hard_links_each_checkpoint_gets_a_copy(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    fit("single", "run", 2)
    first, second = frozen_files("run")
    assert not first.samefile(second) and first.read_bytes() == second.read_bytes()


def test_an_fp32_checkpoint_loads_into_a_bf16_base_only_if_nothing_is_lost():
    learner = Learner(add_lora(decoder().bfloat16(), 2), precision="bf16")
    Learner(add_lora(decoder(seed=1).bfloat16().float(), 2)).save("upcast")  # as the first release saved a bf16 base
    learner.load("upcast")
    assert_close(learner.model.get_input_embeddings().weight, decoder(seed=1).bfloat16().model.embed_tokens.weight, 0)
    Learner(add_lora(decoder(), 2)).save("finer")
    with pytest.raises(UsageError, match="can't hold"):
        learner.load("finer")


def train_qlora(layout, folder):
    strategy = LAYOUTS[layout][1]()
    model = add_lora(load_model(folder / "model", strategy=strategy, quantize="nf4"), 4)
    for steps in (1, 3):  # evaluation and a resume come between the steps
        config = TrainConfig(output_dir=str(folder / "run"), batch_size=3, shuffle=False, max_steps=steps, eval_every=1)
        trainer = Trainer(model, config, train_data=ROWS, eval_data=ROWS[:2], optimizer=sgd, strategy=strategy)
        trainer.fit()
        model = add_lora(load_model(folder / "model", strategy=strategy, quantize="nf4"), 4)
    trainer.export(folder / "merged", merge_lora=True)
    return {name: value for name, value in weights(trainer.model).items() if "lora_" in name}


@pytest.mark.parametrize("layout", ["single", slow("ddp2")])
def test_qlora_equals_plain_peft_on_the_dequantised_weights(layout, tmp_path):
    saved(decoder(**WIDE))
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained("model", quantization_config=nf4, device_map="cpu")
    plain = add_lora(base.dequantize().float(), 4)
    plain_train(plain, batches_of(ROWS, 3), sgd, 1.0)
    for actual in on_ranks(layout, train_qlora, tmp_path):
        assert_close(actual, {name: value for name, value in weights(plain).items() if "lora_" in name}, 1e-4)
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert_close(plain_logits(merged, ROWS[0]), plain_logits(plain, ROWS[0]), 1e-3)
    assert torch.uint8 in {tensor.dtype for tensor in load_file(frozen_files("run")[0]).values()}


def refusal_of_4_bits(layout, folder):
    quantised = add_lora(load_model(folder, strategy=LAYOUTS["ddp2"][1](), quantize="nf4"), 4)
    with pytest.raises(UsageError) as refusal:
        Learner(quantised, strategy=LAYOUTS[layout][1](), optimizer=sgd)
    return str(refusal.value)


@pytest.mark.parametrize("layout", [*map(slow, ("fsdp2", "zero2", "zero3", "tp2"))])
def test_sharding_strategies_refuse_4_bits(layout):
    for message in on_ranks(layout, refusal_of_4_bits, saved(decoder(**WIDE)).resolve()):
        assert "Use one device, or DDP" in message


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("grpo_qwen", "--kl-coefficient 0.1 --precision bf16"), ("dpo", "--lora-train-whole norm"), slow("sft", "")],
)
def test_the_recipes_take_a_4_bit_base(recipe, flags):
    saved(decoder(**WIDE).bfloat16())
    final = train(recipe, f"--model model --quantize nf4 --lora-rank 2 {flags}")
    assert all(tensor.isfinite().all() for tensor in load_file(final / "adapter_model.safetensors").values())


def sampler_gap(layout, folder, quantize):
    strategy = LAYOUTS[layout][1]()
    model = add_lora(load_model(folder, strategy=strategy, quantize=quantize), 4)
    learner = Learner(model, strategy=strategy, optimizer=sgd)
    sampler, gaps = LocalSampler(model), []
    for _ in range(3):
        sampler.sync(learner)
        rows, sampled = [], []
        if strategy.ranks.is_group_leader:
            for completion in sampler.sample([[5, 6, 7]], SamplingSettings(group_size=2, max_new_tokens=5), [0])[0]:
                rows.append(
                    {"input_ids": [5, 6, 7, *completion.token_ids], "labels": [-100] * 3 + completion.token_ids}
                )
                sampled += completion.logprobs
        gaps.append((torch.cat(learner.logprobs(rows)) - torch.tensor(sampled)).abs().max().item())
        learner.forward_backward(strategy.shard(ROWS))
        learner.step()
    return gaps


@pytest.mark.parametrize(
    ("layout", "quantize"),
    [("single", None), ("single", "nf4"), slow("ddp2", "nf4"), slow("fsdp2", None), slow("zero3", None)],
)
def test_the_sampler_follows_an_unmerged_adapter(layout, quantize):
    for gaps in on_ranks(layout, sampler_gap, saved(decoder(**WIDE)).resolve(), quantize):
        assert max(gaps) < 1e-4


def logprobs_of_both(model, copy, words):
    ids = torch.tensor([words(f"Name {number} animals: cat, dog and").input_ids for number in range(8)])
    exact = {name: tensor.float() for name, tensor in model.named_parameters()}
    outputs = copy(ids), torch.func.functional_call(model, exact, ids)
    return [output.logits.float().log_softmax(-1).flatten() for output in outputs]


def layer_outputs_of_both(model, copy, words):
    """In a deep model bf16's noise in the logits is three times the update, so each layer is given the same input."""
    generator, pairs = torch.Generator().manual_seed(0), []
    for name, layer in model.get_base_model().named_modules():
        if hasattr(layer, "lora_A"):
            rows = torch.randn(8, layer.in_features, generator=generator).bfloat16()
            exact = {key: tensor.float() for key, tensor in layer.named_parameters()}
            pairs.append((copy.get_submodule(name)(rows), torch.func.functional_call(layer, exact, rows.float())))
    return [torch.cat([output.float().flatten() for output in side]) for side in zip(*pairs, strict=True)]


def share_that_reaches_the_sampler(model, words, *, lr, measure=logprobs_of_both):
    """Regress the change in the sampler's results on that in the policy's, which plain fp32 peft gives."""
    config = GRPOConfig(precision="bf16", lr=lr, max_steps=8, batch_size=2, group_size=4, max_new_tokens=4)
    prompts = [{"prompt": f"Name {number} animals:"} for number in range(16)]

    def reward(completion_ids):
        return [sum(ids) % 5 for ids in completion_ids]

    model = add_lora(model, 16)
    trainer = GRPOTrainer(model, config, tokenizer=words, rewards=reward, train_data=prompts)

    def both():
        trainer.sampler.sync(trainer.learner)
        with torch.no_grad():
            return measure(model, trainer.sampler._copy.model, words)

    before = both()
    trainer.fit()
    sampler, policy = (new - old for new, old in zip(both(), before, strict=True))
    return (sampler @ policy / (policy @ policy)).item()


def test_small_updates_reach_a_bf16_sampler():
    assert 0.9 < share_that_reaches_the_sampler(decoder(**WIDE).bfloat16(), tokenizer(), lr=2e-5) < 1.1


@pytest.mark.download
def test_small_updates_reach_the_sampler_of_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, words = load_model(name, strategy=SingleDevice()), transformers.AutoTokenizer.from_pretrained(name)
    del model.model.layers[4:]  # each layer is measured alone, and bf16 is slow on most CPUs
    model.config.num_hidden_layers = 4
    print(share := share_that_reaches_the_sampler(model, words, lr=2e-5, measure=layer_outputs_of_both))
    assert 0.9 < share < 1.1
