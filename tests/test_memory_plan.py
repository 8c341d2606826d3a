"""--dry-run's memory plan, against the bytes that real runs hold.

`python tests/test_memory_plan.py` prints the comparison for many more cases.
"""

import gc
import json
import re
import shlex
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from helpers import tokenizer
from ranks import run_ranks
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lean_trainer import Trainer, builtin
from lean_trainer.cli import main
from lean_trainer.cli.command import load_recipe, parse_flags
from lean_trainer.cli.flags import typed_flags
from lean_trainer.cli.plan import estimate
from lean_trainer.cli.workload import PROMPT_LENGTH, Workload
from lean_trainer.models import add_lora
from lean_trainer.rl import DPOTrainer, GRPOTrainer

SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 6, "vocab_size": 2048}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "eos_token_id": 1}
MODELS = {
    "llama": SHAPE,
    "mistral": SHAPE | {"dtype": "bfloat16"},
    "qwen3": SHAPE | {"tie_word_embeddings": True},
    "qwen2": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}  # 135M
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "qwen3_moe": SHAPE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt2": {"n_embd": 128, "n_layer": 6, "n_head": 4, "vocab_size": 2048, "bos_token_id": 1, "eos_token_id": 1},
    "t5": {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4, "vocab_size": 2048}
    | {"decoder_start_token_id": 0},
}
SFT = "sft --max-length 128 --micro-batch-tokens 256 --batch-size 8"
GRPO = "grpo_qwen --max-new-tokens 16 --group-size 4 --batch-size 1 --micro-batch-size 1 --kl-coefficient 0.1"
DPO = "dpo --max-length 128 --micro-batch-tokens 256 --batch-size 4"
ZERO = f"{SFT} --strategy deepspeed --zero-stage"
QUICK = [
    (1, "llama", f"{SFT} --batch-size 4"),
    (1, "llama", f"{DPO} --batch-size 2"),
]
SLOW = [  # two micro-batches a step, as above: the second holds the first one's gradients too
    (1, "llama", f"{SFT} --batch-size 4 --precision bf16 --activation-checkpointing"),
    (1, "llama", f"{SFT} --batch-size 4 --precision bf16 --lora-rank 8"),
    (1, "mistral", f"{SFT} --batch-size 2 --precision bf16 --lora-rank 8 --micro-batch-size 1"),
    (1, "llama", GRPO),
    (2, "llama", f"{SFT} --strategy fsdp2"),
    (2, "llama", f"{ZERO} 3 --precision bf16"),
]
FURTHER = [
    (1, "llama", "sft --max-length 1024 --batch-size 4 --optim sgd"),
    (1, "llama", f"{SFT} --strategy dp --replicas 2"),
    (2, "llama", f"{GRPO} --strategy fsdp2 --precision bf16"),
    (2, "llama", f"{DPO} --strategy fsdp2 --precision bf16"),
    (2, "llama", f"{SFT} --strategy ddp"),
    (2, "llama", f"{SFT} --strategy tp"),
    (2, "llama", f"{SFT} --strategy fsdp2 --cp 2 --precision bf16"),
    (4, "llama", f"{SFT} --strategy fsdp2 --replicas 2"),
    *((2, "llama", f"{ZERO} {stage} --precision bf16") for stage in range(3)),
    (2, "llama", f"{ZERO} 3 --offload-optimizer --offload-param"),
    (2, "llama", f"{ZERO} 2 --tp 2"),
    *((1, kind, SFT) for kind in ("qwen3", "qwen3_moe", "gpt2", "t5")),
    (1, "qwen2", "sft --max-length 1024 --micro-batch-size 1 --batch-size 2 --precision bf16"),
]

PARAMETERS = 70_553_706_496  # Llama 3 70B's
COPIED_RECIPE = """
from dataclasses import dataclass
from lean_trainer.rl import GRPOConfig

@dataclass(kw_only=True)
class Config(GRPOConfig):
    model: str | None = None
    revision: str | None = None
    dry_run: bool = False

def main(config, strategy):
    print("the recipe's own")
"""


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in the tensors made within the block."""

    def __init__(self):
        super().__init__()
        self.storages, self.opaque, self.peak = weakref.WeakSet(), weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on plain tensors
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
                continue
            if tensor.is_mkldnn:
                self.opaque[id(tensor)] = tensor
            elif (storage := tensor.untyped_storage()) not in self.storages:
                self.storages.add(storage)
                if storage.nbytes() >= 2**16:  # sizes are read again each time, since FSDP2 resizes storages
                    alive = sum(each.nbytes() for each in list(self.storages))
                    opaque = sum(each.numel() * each.element_size() for each in list(self.opaque.values()))
                    self.peak = max(self.peak, alive + opaque)
        return result


def planned_and_measured(kind, command):
    """The peak of the second step, when the optimizer has its state. Every row has the length that the plan assumes."""
    model_config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    name, *words = shlex.split(command)
    config, layout, _ = parse_flags(load_recipe(name), typed_flags([*words, "--device=cpu", "--max-steps=2"]))
    strategy = layout.build()
    generator = torch.Generator().manual_seed(0)
    length = getattr(config, "max_length", PROMPT_LENGTH)
    ids = torch.randint(40, 120, (2 * config.batch_size, length), generator=generator).tolist()
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        empty = add_lora(loader.from_config(model_config), config.lora_rank)
    planned, peaks = estimate(Workload(config, layout, empty)).peak, []

    def note_peak(trainer, record):
        gc.collect()
        peaks.append(counter.peak)
        counter.peak = 0

    def counted_run(thread):  # DP's replicas run in threads, which inherit no dispatch mode
        with counter:
            plain_run(thread)

    plain_run = threading.Thread.run
    with (
        PeakBytes() as counter,
        mock.patch("threading.Thread.run", counted_run if len(strategy.devices) > 1 else plain_run),
    ):
        torch.manual_seed(0)
        model = add_lora(loader.from_config(model_config), config.lora_rank)
        options = {"strategy": strategy, "callbacks": [note_peak]}
        if name == "sft":
            rows = [{"input_ids": row, "labels": row} for row in ids]
            Trainer(model, config, train_data=rows, **options).fit()
        elif name == "dpo":
            rows = [{"chosen_input_ids": row, "rejected_input_ids": row[::-1]} for row in ids]
            rows = [
                row | {f"{side}_labels": row[f"{side}_input_ids"] for side in ("chosen", "rejected")} for row in rows
            ]
            DPOTrainer(model, config, train_data=rows, **options).fit()
        else:
            rows = [{"prompt": "".join(map(chr, row))} for row in ids]
            config = replace(config, reward_weights=())  # the recipe's are for its own two rewards
            GRPOTrainer(model, config, tokenizer=tokenizer(), rewards=first_id, train_data=rows, **options).fit()
    return planned, peaks[-1]


def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]


def error_of(ranks, kind, command):
    if ranks == 1 and "--strategy" not in command:
        results = [planned_and_measured(kind, command)]
    else:
        results = run_ranks(ranks, planned_and_measured, kind, command)
    planned, measured = zip(*results, strict=True)
    return planned[0] / max(measured) - 1


@pytest.mark.parametrize(
    ("ranks", "kind", "command"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_the_plan_is_near_the_measured_peak(ranks, kind, command):
    assert -0.1 < error_of(ranks, kind, command) < 0.3


@pytest.fixture
def plan_of(tmp_path, monkeypatch, capsys):
    """Runs --dry-run for a 70B Llama's config, and returns the table's rows in bytes per parameter."""
    monkeypatch.chdir(tmp_path)
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    transformers.LlamaConfig(**shape).save_pretrained("70b")
    Path("mine.py").write_text(COPIED_RECIPE)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started a process"))

    def plan_of(words):
        main(["mine.py", "--model=70b", "--dry-run", "--device=cuda", "--batch-size=64", *words.split()])
        own_line, _, title, *rows = capsys.readouterr().out.splitlines()
        assert own_line == "the recipe's own" and f"{PARAMETERS:,} parameters" in title
        found = re.findall(r"  (\w[a-z ]*\w) +([\d,.]+) GiB", "\n".join(rows))
        return {part: float(size.replace(",", "")) * 2**30 / PARAMETERS for part, size in found}

    return plan_of


def test_a_70b_model_on_64_gpus(plan_of):
    plan = plan_of("--nproc 64 --strategy fsdp2 --kl-coefficient 0.1")
    assert plan["optimizer"] == pytest.approx(8 / 64, rel=0.01)
    assert plan["reference"] == pytest.approx(4 / 64, rel=0.01)
    assert plan["sampler"] == pytest.approx(2, rel=0.01)
    cached_tokens = 8 * 256 + PROMPT_LENGTH  # one prompt and its group
    assert plan["sampler cache"] * PARAMETERS == pytest.approx(cached_tokens * 80 * 2 * 8 * 128 * 2, rel=0.01)
    parts = ("weights", "gradients", "optimizer", "activations", "reference", "sampler")
    assert plan["peak"] == pytest.approx(sum(plan[part] for part in parts), rel=0.01)

    replicated = plan_of("--nproc 64 --strategy fsdp2 --replicas 4 --cp 8 --micro-batch-tokens 4096")
    assert replicated["optimizer"] == pytest.approx(8 / 16, rel=0.01)
    assert replicated["reference"] == 0
    assert replicated["activations"] < plan["activations"] / 6


def test_offloading_moves_memory_to_the_host(plan_of):
    Path("zero.json").write_text('{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}')
    plan = plan_of("--nproc 64 --strategy deepspeed --deepspeed-config zero.json")
    assert plan["optimizer"] == 0
    assert plan["host memory"] >= 16 / 64


def test_a_layout_that_the_model_refuses_is_refused(plan_of):
    with pytest.raises(SystemExit, match="tp=16 doesn't divide the model's num_key_value_heads"):
        plan_of("--nproc 64 --strategy tp --tp 16")


def test_a_config_with_no_tokenizer_still_gets_its_plan(tmp_path, capsys):
    transformers.LlamaConfig(**SHAPE).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="Can't load the tokenizer"):
        main(["sft", f"--model={tmp_path}", "--dry-run"])
    assert "optimizer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "row", "parts"),
    [
        ("sft", {"prompt": "a", "completion": "b"}, ""),
        ("seq2seq", {"source": "a", "target": "b"}, ""),
        ("pretrain_gpt2", {"text": "abc" * 9}, ""),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c"}, "reference "),
        ("grpo_qwen", {"question": "a", "answer": "1"}, "reference sampler sampler "),
    ],
)
def test_each_recipe_counts_its_data_and_then_plans_with_no_weights(recipe, row, parts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, kind = builtin.byte_tokenizer(), "gpt2" if recipe == "pretrain_gpt2" else "llama"
    shape = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    for part in (builtin.small_bert_to_bert(text, 0).config if recipe == "seq2seq" else shape, text):
        part.save_pretrained("model")
    Path("rows.jsonl").write_text(f"{json.dumps(row)}\n" * 50)
    main([recipe, "--model=model", "--data=rows.jsonl", "--dry-run", "--nproc=8", "--strategy=fsdp2"])
    data, plan = capsys.readouterr().out.split("\nMemory for one ")
    assert data.startswith("Data: ") and "fsdp2, 8 rank(s)" in plan
    assert " ".join(re.findall(r"^  (\w+)", plan, re.M)) == f"weights gradients optimizer activations {parts}peak"
    assert not Path("runs").exists()


def test_the_plan_reads_the_revision_asked_for(tmp_path, monkeypatch, capsys):
    cached = tmp_path / "models--me--llama/snapshots"
    for commit, layers in (("a" * 40, 1), ("b" * 40, 2)):
        transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": layers}).save_pretrained(cached / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "mine.py").write_text(COPIED_RECIPE)
    for commit in ("a" * 40, "b" * 40):
        main([str(tmp_path / "mine.py"), "--model=me/llama", f"--revision={commit}", "--dry-run"])
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(cached / commit))
        assert f"{model.num_parameters():,} parameters" in capsys.readouterr().out


def test_an_adapter_is_planned_as_one(tmp_path, capsys):
    def optimizer_line(*words):
        main(["sft", "--dry-run", *words])
        return re.search(r"optimizer.*", capsys.readouterr().out)[0]

    for part in (transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)), builtin.byte_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    for part in (
        add_lora(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), 8),
        builtin.byte_tokenizer(),
    ):
        part.save_pretrained(tmp_path / "adapter")
    new_adapter = optimizer_line(f"--model={tmp_path}/base", "--lora-rank=8")
    assert optimizer_line(f"--model={tmp_path}/adapter") == new_adapter != optimizer_line(f"--model={tmp_path}/base")


def test_a_recipe_that_builds_its_own_model_gets_no_plan(capsys, caplog):
    main(["grpo_qwen", "--dry-run", "--nproc=2", "--strategy=ddp"])
    assert "Memory" not in capsys.readouterr().out
    assert "No memory plan" in caplog.text


@pytest.mark.parametrize("model_config", [None, transformers.ViTConfig()])
def test_a_model_that_cannot_be_sized_still_gets_the_recipes_dry_run(model_config, tmp_path, capsys, caplog):
    for part in filter(None, [builtin.byte_tokenizer(), model_config]):
        part.save_pretrained(tmp_path)
    main(["sft", f"--model={tmp_path}", "--dry-run"])
    assert capsys.readouterr().out.startswith("Data: ")
    assert "No memory plan. Can't" in caplog.text


if __name__ == "__main__":
    import conftest  # noqa: F401

    for case in QUICK + SLOW + FURTHER:
        if len(sys.argv) == 1 or re.search(sys.argv[1], str(case)):
            print(f"{error_of(*case):+.0%}", *case, flush=True)
