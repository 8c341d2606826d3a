"""Multimodal checkpoints, mixtures of experts and quantised files, against the plain model."""

import copy
import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from command import run
from families import tiny
from helpers import assert_close, batches_of, decoder, plain_logits, plain_train, sgd, token_rows, tokenizer, weights
from layouts import LAYOUTS
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import Learner, SingleDevice, TrainConfig, Trainer, UsageError, load_model
from lean_trainer.models import add_lora, freeze_towers

ROWS = token_rows(6)
CPU = SingleDevice(device="cpu")
QWEN35, GEMMA3 = "Qwen3_5ForConditionalGeneration", "Gemma3ForConditionalGeneration"
DATA = {
    "sft": [{"prompt": f"{n} + 1?", "completion": str(n + 1)} for n in range(8)],
    "dpo": [{"prompt": f"{n} + 1?", "chosen": str(n + 1), "rejected": "no"} for n in range(8)],
    "grpo_qwen": [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(8)],
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def on_ranks(layout, function, *arguments):
    ranks = LAYOUTS[layout][0]
    return run_ranks(ranks, function, layout, *arguments) if ranks > 1 else [function(layout, *arguments)]


def saved(model, folder="model"):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return Path(folder)


def train(recipe, flags, output="run"):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in DATA[recipe]))
    flags += " --max-new-tokens 3 --group-size 2" if recipe == "grpo_qwen" else ""
    run(f"{recipe} --data rows.jsonl --output-dir {output} --max-steps 2 --batch-size 4 --lr 0.01 {flags}".split())
    return Path(output, "final")


def losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        (QWEN35, "sft"),
        (GEMMA3, "grpo_qwen"),
        slow(QWEN35, "grpo_qwen"),
        slow(GEMMA3, "dpo"),
        *(slow(f"{n}ForConditionalGeneration", r) for n in ("Gemma4", "Qwen2_5_VL", "Llama4") for r in DATA),
    ],
)
def test_a_multimodal_checkpoint_comes_back_whole(name, recipe):
    source = saved(tiny(name))
    (source / "preprocessor_config.json").write_text('{"size": 3}')
    final = train(recipe, "--model model --weight-decay 0.1")
    assert type(load_model(final, strategy=CPU)).__name__ == name
    assert (final / "preprocessor_config.json").read_text() == '{"size": 3}'
    before, after = (load_file(folder / "model.safetensors") for folder in (source, final))
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed and not [key for key in changed if "vis" in key or "projector" in key]


@pytest.mark.parametrize("name", [QWEN35, slow("Llama4ForConditionalGeneration"), slow("Llama4ForCausalLM")])
def test_an_adapter_works_on_the_checkpoints_own_class(name):
    saved(tiny(name))
    adapter = train("sft", "--model model --lora-rank 2")
    merged = getattr(transformers, name).from_pretrained(train("sft", "--model model --lora-rank 2 --merge-lora", "m"))
    reopened = peft.PeftModel.from_pretrained(getattr(transformers, name).from_pretrained("model"), adapter)
    assert_close(plain_logits(reopened, ROWS[0]), plain_logits(merged, ROWS[0]), 1e-4)
    assert (plain_logits(reopened, ROWS[0]) - plain_logits(tiny(name), ROWS[0])).abs().max() > 0.01
    assert not [key for key in load_file(adapter / "adapter_model.safetensors") if "vis" in key]


def train_gemma(layout):
    config = TrainConfig(batch_size=3, shuffle=False, max_grad_norm=0.5)
    model = freeze_towers(tiny(GEMMA3))
    trainer = Trainer(model, config, train_data=ROWS, optimizer=sgd, strategy=LAYOUTS[layout][1]())
    trainer.fit()
    return trainer.learner.objective.packed, {
        name: trainer.strategy.weight(name).clone() for name in dict(model.named_parameters())
    }


@pytest.mark.parametrize("layout", ["single", "dp2", *map(slow, ("ddp2", "fsdp2", "cp2", "tp2", "zero2", "zero3"))])
def test_a_multimodal_model_learns_the_same_on_the_packed_path(layout):
    plain = tiny(GEMMA3)
    plain_train(plain, batches_of(ROWS, 3), sgd, 0.5)
    for packed, actual in on_ranks(layout, train_gemma):
        assert packed
        assert_close(actual, weights(plain), 1e-4)


def test_rows_with_images_take_the_models_own_loss():
    model = tiny("LlavaForConditionalGeneration")
    vision, image = model.config.vision_config, model.config.image_token_id
    ids = [image] * (vision.image_size // vision.patch_size) ** 2 + [5, 6, 7]
    row = {"input_ids": ids, "labels": [-100] * (len(ids) - 2) + [6, 7]}
    row["pixel_values"] = torch.linspace(-1, 1, 3 * vision.image_size**2).view(3, vision.image_size, -1)
    expected = model(**{key: torch.as_tensor(value)[None] for key, value in row.items()}).loss.item()
    learner = Learner(model, optimizer=sgd)
    assert learner.forward_backward([row])["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UsageError, match="pixel_values"):
        learner.logprobs([row])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_hybrid_model_trains_with_activation_checkpointing(precision):
    gradients = []
    for recompute in (False, True):
        model = freeze_towers(tiny(QWEN35))
        Learner(model, optimizer=sgd, precision=precision, activation_checkpointing=recompute).forward_backward(ROWS)
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert_close(*gradients)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_checkpoint_of_the_language_model_alone_loads_into_the_whole_model(rank):
    """The first release opened such a checkpoint with AutoModelForCausalLM, and so saved no tower."""
    saved(tiny(QWEN35))
    models = transformers.AutoModelForCausalLM.from_pretrained("model"), load_model("model", strategy=CPU)
    old, new = (Learner(add_lora(freeze_towers(model), rank), optimizer=sgd) for model in models)
    assert type(models[0]) is not type(models[1])
    for learner in (old, old, new):
        if learner is new:
            new.load("checkpoint")
        elif old.steps:
            old.save("checkpoint")
        learner.forward_backward(ROWS)
        learner.step()
    assert_close(new.logprobs(ROWS), old.logprobs(ROWS))


def mixtral():
    return tiny("MixtralForCausalLM", output_router_logits=True, router_aux_loss_coef=0.5)


def own_loss(model, rows):
    """The model's own loss on one padded batch, the router's included."""
    ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
    real = pad_sequence([torch.ones_like(row) for row in ids], True)
    return model(pad_sequence(ids, True), attention_mask=real, labels=pad_sequence(labels, True, -100)).loss


def row_by_row(model, rows):
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    return sum(own_loss(model, [row]) * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


def train_mixtral(layout, options):
    config, model, records = TrainConfig(batch_size=3, shuffle=False, max_grad_norm=0.5, **options), mixtral(), []
    options = {"optimizer": sgd, "callbacks": [lambda _, record: records.append(record)]}
    trainer = Trainer(model, config, train_data=ROWS, strategy=LAYOUTS[layout][1](), **options)
    trainer.fit()
    assert trainer.learner.objective.packed and all(record["router_loss"] > 0.5 for record in records)
    whole = {name: trainer.strategy.weight(name).clone() for name in dict(model.named_parameters())}
    return [record["loss"] for record in records], whole


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("single", {}),
        ("single", {"activation_checkpointing": True}),
        ("single", {"micro_batch_size": 1}),
        ("dp2", {"micro_batch_size": 1}),
        slow("single", {"compile": True}),
        slow("cp2", {}),
        *(slow(layout, {"micro_batch_size": 1}) for layout in ("ddp2", "fsdp2", "zero3")),
    ],
)
def test_the_router_loss_is_the_models_own_on_each_micro_batch(layout, options, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # the same graphs, with no C++
    plain, loss = mixtral(), row_by_row if "micro_batch_size" in options else own_loss
    expected, _ = plain_train(plain, batches_of(ROWS, 3), sgd, 0.5, loss)
    for actual in on_ranks(layout, train_mixtral, options):
        assert_close(actual, (expected, weights(plain)), 1e-4)


def test_evaluation_leaves_the_router_loss_out():
    without = mixtral()
    without.config.output_router_logits = False
    assert Learner(mixtral()).evaluate(ROWS) == pytest.approx(Learner(without).evaluate(ROWS))


@pytest.mark.parametrize("recipe", ["dpo", "grpo_qwen"])
def test_rl_recipes_train_with_the_router_loss(recipe):
    saved(mixtral())
    final = train(recipe, "--model model")
    assert "router_loss" in Path("run/metrics.jsonl").read_text()
    assert transformers.AutoConfig.from_pretrained(final).output_router_logits


def test_fused_experts_compute_in_bf16():
    types = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            if "mm" in function.__name__.split(".")[0] and args[0].shape[-1] > 1:  # not the rotary angles
                types.add(args[1].dtype)
            return function(*args, **kwargs or {})

    model = decoder("qwen3_moe")
    learner = Learner(model, optimizer=sgd, precision="bf16")
    for layer in model.model.layers:
        mode = Products()
        layer.mlp.experts.register_forward_pre_hook(lambda *_, mode=mode: mode.__enter__() and None)
        layer.mlp.experts.register_forward_hook(lambda *_, mode=mode: mode.__exit__(None, None, None))
    learner.forward_backward(ROWS)
    assert types == {torch.bfloat16}
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


def saved_in_fp8(quantization):
    model = decoder("llama")
    folder = saved(model)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scale = tensors[name].abs().max() / 400
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale.expand(rows // 16, columns // 16).contiguous()
        model.get_parameter(name).data = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | quantization))
    return model


def test_an_fp8_checkpoint_is_dequantised():
    expected = saved_in_fp8({"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}})
    learner = Learner(load_model("model", strategy=CPU), optimizer=sgd)
    assert_close(weights(learner.model), weights(expected))
    learner.export("out")
    assert_close(weights(transformers.AutoModelForCausalLM.from_pretrained("out")), weights(expected))


@pytest.mark.parametrize(
    ("quantization", "cause"), [({}, "weight_scale_inv"), ({"quantization_config": {"quant_method": "new"}}, "new")]
)
def test_a_quantised_checkpoint_that_cant_be_dequantised_is_refused(quantization, cause):
    saved_in_fp8(quantization)
    with pytest.raises(UsageError, match=f"quantised.*{cause}"):
        load_model("model", strategy=CPU)


def test_fp8_weights_in_a_model_that_was_passed_in_are_refused():
    model = decoder("llama")
    model.model.layers[0].mlp.up_proj.to(torch.float8_e4m3fn)
    with pytest.raises(UsageError, match="float8_e4m3fn"):
        Learner(model)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UsageError, match="later tokens"):
        Learner(decoder("bert", is_decoder=False))


@pytest.mark.parametrize("recipe", DATA)
def test_an_exported_adapter_trains_on(recipe):
    saved(decoder())
    first = train("sft", "--model model --lora-rank 2 --lora-targets q_proj v_proj --lora-alpha 8", "first")
    second = train(recipe, f"--model {first} --lr 0")
    assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in (first, second)), 0)
    config = peft.PeftConfig.from_pretrained(second)
    assert (config.lora_alpha, set(config.target_modules)) == (8, {"q_proj", "v_proj"})
    assert config.base_model_name_or_path == str(Path("model").resolve())
    with pytest.raises(UsageError, match="adapter already"):
        train(recipe, f"--model {first} --lora-rank 4", "third")


def test_an_adapter_with_a_grown_vocabulary_loads():
    saved(decoder())
    base = load_model("model", strategy=CPU)
    base.resize_token_embeddings(140)
    model = add_lora(base, 2)
    Learner(model).export("adapter")
    row = {"input_ids": [139, 5, 135]}
    assert_close(plain_logits(load_model("adapter", strategy=CPU), row), plain_logits(model, row))


@pytest.mark.parametrize("kind", ["qwen2", "llama"])
def test_modules_are_trained_whole_beside_the_adapter(kind):
    saved(decoder(kind))
    flags = "--model model --lora-rank 2 --lora-dropout 0.1 --lora-train-whole embed_tokens norm"
    merged = transformers.AutoModelForCausalLM.from_pretrained(train("sft", f"{flags} --merge-lora", "merged"))
    reopened = load_model(train("sft", flags), strategy=CPU).eval()
    assert_close(plain_logits(reopened, ROWS[0]), plain_logits(merged, ROWS[0]), 1e-4)
    assert not torch.equal(merged.model.embed_tokens.weight, decoder(kind).model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("sft", "--lora-rank 2 --lora-targets q_proj vproj", "no module named 'vproj'"),
        ("sft", "--lora-alpha 4", "need a rank"),
        ("sft", "--lora-rank 2 --lora-dropout 1", "below 1"),
        ("sft", "--quantize nf4", "Add a LoRA adapter"),
        ("sft", "--quantize nf4 --lora-rank 2 --strategy dp --replicas 2", "4-bit"),
    ],
)
def test_lora_flags_that_cant_work_are_refused(recipe, flags, cause):
    saved(decoder())
    with pytest.raises(UsageError, match=cause):
        train(recipe, f"--model model {flags}")


@pytest.mark.parametrize(("flag", "dtype"), [("", torch.float32), ("--export-dtype bf16", torch.bfloat16)])
def test_the_export_has_the_type_that_was_asked_for(flag, dtype):
    saved(copy.deepcopy(decoder()).bfloat16())
    final = train("sft", f"--model model --lora-rank 2 --merge-lora --precision bf16 {flag}")
    assert {tensor.dtype for tensor in load_file(final / "model.safetensors").values()} == {dtype}
    assert transformers.AutoModelForCausalLM.from_pretrained(final).dtype == dtype


def test_merging_with_no_adapter_is_mentioned(capsys):
    saved(decoder())
    train("sft", "--model model --merge-lora")
    assert "--merge-lora had nothing to merge" in capsys.readouterr().out
    assert len(losses("run")) == 2
