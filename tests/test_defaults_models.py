"""With no option set, a model is loaded, trained and exported as it is, or refused with the cause."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from command import run
from families import tiny
from helpers import VOCABULARY, assert_close, decoder, plain_logits, sgd, token_rows, tokenizer, weights
from layouts import LAYOUTS
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from lean_trainer import Learner, ModelLoss, SingleDevice, TrainConfig, Trainer, UsageError, load_model, load_tokenizer
from lean_trainer.models import FrozenCopy, add_lora
from lean_trainer.rl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

CPU = SingleDevice(device="cpu")
ROWS = token_rows(4)
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewrite(path, change):
    save_file(change({name: t.clone() for name, t in load_file(path).items()}), path, metadata={"format": "pt"})


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize(("kind", "old", "new"), [("llama", "", "_orig_mod."), ("qwen3_moe", "mlp.", "_orig_mod.mlp.")])
def test_weights_saved_from_a_compiled_model_load_and_export_under_plain_names(kind, old, new):
    decoder(kind).save_pretrained("model")
    plain = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    rewrite("model/model.safetensors", lambda tensors: {name.replace(old, new, 1): t for name, t in tensors.items()})
    model = load_model("model", strategy=CPU)
    assert_close(weights(model), weights(decoder(kind)), 0)
    Learner(model).export("out")
    assert_close(load_file("out/model.safetensors"), plain, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("lm_head"), "lack 1 .*lm_head.weight"),
        (without("layers.1."), "lack 9 .*layers.1"),
        (lambda tensors: {f"policy.{name}": t for name, t in tensors.items()}, "They hold policy.lm_head"),
        (lambda tensors: tensors | {"lm_head.weight": torch.zeros(5, 32)}, r"lm_head.weight has the shape \(5, 32\)"),
    ],
)
def test_weights_that_the_files_lack_are_not_made_up(change, cause):
    decoder("llama").save_pretrained("model")
    rewrite("model/model.safetensors", change)
    with pytest.raises(UsageError, match=cause):
        load_model("model", strategy=CPU)


def test_a_weight_file_that_is_cut_short_is_named():
    decoder("llama").save_pretrained("model")
    os.truncate("model/model.safetensors", 5000)
    with pytest.raises(UsageError, match="Can't load the model 'model'"):
        load_model("model", strategy=CPU)


def test_a_checkpoint_without_its_vision_encoder_trains_on_text_and_gains_none():
    tiny("LlavaForConditionalGeneration").save_pretrained("model")
    rewrite("model/model.safetensors", without("vision_tower"))
    learner = Learner(model := load_model("model", strategy=CPU), optimizer=sgd)
    learner.forward_backward(ROWS)
    learner.export("out")
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()
    size = model.config.vision_config.image_size
    with pytest.raises(UsageError, match="files lack"):
        learner.forward_backward([ROWS[0] | {"pixel_values": torch.zeros(3, size, size)}])


@pytest.mark.parametrize("rank", [0, 2])
def test_a_weight_beside_the_encoder_may_be_absent_with_it_but_not_alone(rank):
    tiny("LlavaNextForConditionalGeneration").save_pretrained("model")
    rewrite("model/model.safetensors", without("image_newline"))
    with pytest.raises(UsageError, match=r"lack 1 .*image_newline"):
        load_model("model", strategy=CPU)
    rewrite("model/model.safetensors", without("vision_tower"))
    Learner(add_lora(load_model("model", strategy=CPU), rank)).export("out", merge_lora=True)
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()


@pytest.mark.parametrize("part", ["whole", "base"])
def test_a_tied_head_and_a_tensor_to_spare_are_no_fault(part):
    model = decoder("llama", tie_word_embeddings=True)
    (model if part == "whole" else model.model).save_pretrained("model")
    rewrite("model/model.safetensors", lambda tensors: tensors | {"v_head.summary.weight": torch.zeros(1, 32)})
    assert_close(weights(load_model("model", strategy=CPU)), weights(model), 0)


def test_pretraining_refuses_a_folder_with_no_tokenizer():
    decoder("gpt2").config.save_pretrained("model")
    Path("texts.jsonl").write_text("".join(json.dumps({"text": f"text {n}"}) + "\n" for n in range(200)))
    with pytest.raises(UsageError, match=r"tokenizer of 'model'.*no tokenizer\.json"):
        run(["pretrain_gpt2", "--model", "model", "--data", "texts.jsonl", "--max-length", "8", "--dry-run"])


@pytest.mark.parametrize("kind", ["qwen2", "bert", "t5", "gemma2"])
def test_a_tokenizer_is_not_made_up(kind):
    transformers.AutoConfig.for_model(kind).save_pretrained("model")
    with pytest.raises(UsageError, match="tokenizer of 'model'"):
        load_tokenizer("model", strategy=CPU)


def test_tokenizers_with_older_files_or_none_still_load():
    transformers.BertConfig().save_pretrained("bert")
    Path("bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhi\n")
    assert load_tokenizer("bert", strategy=CPU)("hi")["input_ids"] == [2, 5, 3]
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    assert len(load_tokenizer("bytes", strategy=CPU)("hi")["input_ids"]) == 3


def trained_adapter(base="base", words=None, **options):
    """Exports it to run/final, and returns its logits."""
    model = add_lora(load_model(base, strategy=CPU, **options), 2)
    learner = Learner(model, optimizer=sgd)
    learner.forward_backward(ROWS)
    learner.step()
    learner.export("run/final", tokenizer=words)
    return plain_logits(model.eval(), ROWS[0])


def reopened(path="run/final"):
    return plain_logits(load_model(path, strategy=CPU).eval(), ROWS[0])


def test_an_adapter_finds_its_own_base_from_another_directory(monkeypatch):
    decoder("llama").save_pretrained("base")
    decoder("llama", seed=1).save_pretrained("elsewhere/base")
    expected = trained_adapter()
    monkeypatch.chdir("elsewhere")
    assert_close(reopened("../run/final"), expected)
    assert_close(plain_logits(transformers.AutoModelForCausalLM.from_pretrained("../run/final"), ROWS[0]), expected)


def test_an_adapter_finds_a_base_that_moved_with_it_and_names_one_that_is_gone(tmp_path, monkeypatch):
    decoder("llama").save_pretrained("old/base")
    monkeypatch.chdir("old")
    expected = trained_adapter()
    monkeypatch.chdir(tmp_path)
    os.rename("old", "new")
    assert_close(reopened("new/run/final"), expected)
    shutil.rmtree("new/base")
    with pytest.raises(UsageError, match="old/base, is gone"):
        reopened("new/run/final")


@pytest.mark.parametrize(
    ("other", "file"), [({"seed": 1}, "model.safetensors"), ({"rms_norm_eps": 0.1}, "config.json")]
)
def test_an_adapter_names_what_has_changed_in_its_base(other, file):
    decoder("llama").save_pretrained("base")
    expected = trained_adapter()
    decoder("llama", **other).save_pretrained("base")
    with pytest.raises(UsageError, match=f"base, has changed .*: {file}"):
        reopened()
    decoder("llama").save_pretrained("base")
    assert_close(reopened(), expected)


def test_an_adapter_of_pefts_own_or_of_an_earlier_release_opens():
    decoder("llama").save_pretrained("base")
    model = add_lora(transformers.AutoModelForCausalLM.from_pretrained("base"), 2)
    model.save_pretrained("adapter")
    assert_close(weights(load_model("adapter", strategy=CPU)), weights(model), 0)


def test_an_adapters_weights_are_not_made_up():
    decoder("llama").save_pretrained("base")
    trained_adapter()
    rewrite("run/final/adapter_model.safetensors", without("v_proj"))
    with pytest.raises(UsageError, match="v_proj"):
        reopened()


@pytest.mark.slow
def test_a_qlora_adapter_reopens_quantised():
    decoder("llama", hidden_size=64, intermediate_size=64).save_pretrained("base")
    expected = trained_adapter(quantize="nf4")
    assert_close(reopened(), expected)
    Learner(load_model("run/final", strategy=CPU)).export("again")
    assert_close(reopened("again"), expected)


def test_an_adapter_reopens_with_the_stop_token_that_was_taught():
    words = tokenizer()
    words.add_tokens(["<end>"], special_tokens=True)
    words.chat_template = words.chat_template.replace("<eos>", "<end>")
    decoder("llama", vocab_size=len(words)).save_pretrained("base")
    rows = [{"input_ids": words.apply_chat_template(CHAT)["input_ids"]}]
    config = TrainConfig(output_dir="run", max_steps=25, lr=0.02, save_every=None)
    Trainer(add_lora(load_model("base", strategy=CPU), 8), config, train_data=rows, tokenizer=words).fit()
    prompt = words.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    reply = load_model("run/final", strategy=CPU).generate(prompt, max_new_tokens=12, do_sample=False)
    assert words.decode(reply[0, prompt.shape[1] :]) == "yo<end>"


# transformers lists the first one's tensors, creates the second's in fp32, and keeps the third's from fp16 only.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("DeepseekV3ForCausalLM", torch.bfloat16),
        ("HunYuanMoEV1ForCausalLM", torch.bfloat16),
        ("GptOssForCausalLM", torch.float16),
    ],
)
def test_tensors_that_transformers_keeps_in_fp32_stay_so(name, dtype):
    model = tiny(name)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.copy_(7 + torch.arange(len(buffer)) / 1000)  # all one value in bf16
    model.save_pretrained("in")
    half = type(model).from_pretrained("in", dtype=dtype)
    half.save_pretrained("half")
    expected = load_file("half/model.safetensors")
    assert {tensor.dtype for tensor in expected.values()} == {dtype, torch.float32}

    learner = Learner(model)
    learner.export("out", dtype=dtype)
    assert_close(load_file("out/model.safetensors"), expected, 0)
    assert_close(dict(learner.named_weights(dtype=dtype)), expected, 0)
    assert {key: kind for key, _, kind in learner.weight_specs(dtype=dtype)} == {
        k: t.dtype for k, t in expected.items()
    }
    copy = FrozenCopy(model, torch.device("cpu"), dtype)
    copy.load(learner.named_weights(dtype=dtype))
    assert_close(copy.model.state_dict(), half.state_dict(), 0)


def experts_chosen(layout):
    """A bias whose values are all one in bf16 sends every token to the last two experts."""
    model = tiny("Ernie4_5_MoeForCausalLM")
    router = model.model.layers[1].mlp.gate
    with torch.no_grad():
        router.moe_statics.e_score_correction_bias.copy_(1024 + torch.arange(4.0))
    chosen = []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, args: chosen.extend(args[1].flatten().tolist())
    )
    learner = Learner(model, strategy=LAYOUTS[layout][1](), optimizer=sgd, precision="bf16")
    chosen.clear()
    learner.forward_backward(learner.strategy.shard(ROWS))
    return set(chosen)


@pytest.mark.slow
def test_sharding_does_not_round_a_routers_bias():
    assert run_ranks(2, experts_chosen, "fsdp2") == [{2, 3}, {2, 3}]


def test_a_router_that_is_trained_beside_an_adapter_stays_in_fp32():
    Learner(add_lora(tiny("DeepseekV3ForCausalLM"), 2, targets=["o_proj"], train_whole=["gate"])).export(
        "out", dtype=torch.bfloat16
    )
    types = {name: tensor.dtype for name, tensor in load_file("out/adapter_model.safetensors").items()}
    assert set(types.values()) == {torch.bfloat16, torch.float32}
    assert all((kind == torch.float32) == (".gate." in name) for name, kind in types.items())


def contrastive_loss(vectors):
    return F.cross_entropy(vectors[:, 0] @ vectors[:, 1].T, torch.arange(len(vectors)))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.linspace(0, 99, VOCABULARY * 4).sin().view(-1, 4), freeze=False)

    def forward(self, input_ids, **_):
        return contrastive_loss(self.embed(input_ids[:, :2]))


class ContrastiveBert(transformers.BertForSequenceClassification):
    def forward(self, input_ids):
        return contrastive_loss(self.get_input_embeddings()(input_ids[:, :2]))


@pytest.mark.parametrize("make", [Contrastive, lambda: ContrastiveBert(decoder("bert").config)], ids=["plain", "bert"])
def test_a_loss_that_may_compare_rows_is_split_only_when_asked(make):
    ids, model = torch.randint(VOCABULARY, (32, 512), generator=torch.Generator().manual_seed(0)), make()

    def loss(**limits):
        learner = Learner(model, objective=ModelLoss(), optimizer=sgd, **limits)
        return learner.forward_backward([{"input_ids": row} for row in ids])["loss"]

    assert loss() == pytest.approx(model(ids).item(), rel=1e-5)
    halves = (model(ids[:16]) + model(ids[16:])).item() / 2
    assert [loss(micro_batch_size=16), loss(micro_batch_tokens=16 * 512)] == pytest.approx([halves] * 2, rel=1e-5)


def test_a_loss_function_can_ask_whether_its_rows_have_a_column():
    seen = []

    def loss(logprobs, tokens):
        seen.append([name in tokens for name in ("source", "sometimes", "never")])
        more = tokens.with_column("old", logprobs)
        assert more["old"] is logprobs and "old" in more and list(more) == [*tokens, "old"]
        return -logprobs

    rows = [row | {"source": "text"} for row in ROWS]
    rows[0]["sometimes"] = 1.0
    Learner(decoder(), optimizer=sgd).forward_backward(rows, loss)
    assert seen == [[True, False, False]]


class TextProcessor(transformers.ProcessorMixin):
    """As a vision model's, without the image processor, which needs an imaging library."""

    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)


def test_a_processor_is_exported_with_its_templates_stop_token():
    words = tokenizer()
    words.add_tokens(["<end>"], special_tokens=True)
    template, words.chat_template = words.chat_template.replace("<eos>", "<end>"), None
    config = TrainConfig(output_dir="run", max_steps=1, save_every=None)
    model = decoder("llama", vocab_size=len(words))
    Trainer(model, config, train_data=ROWS, tokenizer=TextProcessor(words, chat_template=template)).fit()
    assert load_tokenizer("run/final", strategy=CPU).chat_template == template
    assert (
        words.convert_tokens_to_ids("<end>") in transformers.GenerationConfig.from_pretrained("run/final").eos_token_id
    )


def test_dpo_and_grpo_take_a_processor():
    words = tokenizer()
    template, words.chat_template = words.chat_template, None
    processor, settings = TextProcessor(words, chat_template=template), {"max_steps": 1, "save_every": None}
    pairs = [{"prompt": CHAT[:1], "chosen": "yo", "rejected": "no"}]
    DPOTrainer(decoder(), DPOConfig(output_dir="dpo", **settings), tokenizer=processor, train_data=pairs).fit()
    config = GRPOConfig(output_dir="grpo", group_size=2, max_new_tokens=2, **settings)
    options = {"train_data": [{"prompt": CHAT[:1]}], "rewards": lambda completions: [0.0, 1.0]}
    GRPOTrainer(decoder(), config, tokenizer=processor, **options).fit()
    assert [load_tokenizer(path, strategy=CPU).chat_template for path in ("dpo/final", "grpo/final")] == [template] * 2


def test_a_tokenizer_that_cannot_be_exported_is_refused_before_training():
    steps = []
    with pytest.raises(UsageError, match="tokenizer or processor, not a str"):
        options = {"train_data": ROWS, "tokenizer": "gpt2", "callbacks": [lambda *_: steps.append(1)]}
        Trainer(decoder(), TrainConfig(output_dir="run", max_steps=1), **options).fit()
    assert not steps


@pytest.mark.parametrize("rank", [0, 2])
def test_exported_files_have_the_umasks_mode(rank):
    before = os.umask(0o027)
    try:
        Learner(add_lora(decoder(), rank)).export("out", tokenizer=tokenizer())
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}
