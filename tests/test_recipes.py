"""The supervised recipes, run as a user runs them."""

import copy
import dataclasses
import json
import math
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from forked import run_python
from helpers import assert_close, decoder, tokenizer, weights
from ranks import run_ranks
from safetensors.torch import load_file
from test_accelerate_config import TRL

from lean_trainer import SingleDevice, TrainConfig, UsageError, builtin
from lean_trainer.cli import main

RECIPES = ("sft", "seq2seq", "pretrain_gpt2")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a small data file for each recipe."""
    monkeypatch.chdir(tmp_path)
    pairs = builtin.spelling_pairs(50)
    write("sft.jsonl", [{"prompt": pair["source"], "completion": pair["target"]} for pair in pairs])
    write("seq2seq.jsonl", pairs)
    write("pretrain_gpt2.jsonl", builtin.sentences()[:50])
    return tmp_path


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def lean_train(command):
    main(command.split())


def records(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def short_run(recipe, name):
    # A large eps keeps Adam from magnifying gradients that are only rounding.
    return f"{recipe} --data {recipe}.jsonl --output-dir {name} --max-steps 2 --batch-size 5 --eps 1e-3"


def outcome(name):
    kept = ("loss", "grad_norm", "eval_loss", "eval_exact_match")
    lines = [{key: line[key] for key in kept if key in line} for line in records(name)]
    return lines, load_file(f"{name}/final/model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric", "low", "high"),
    [("sft", "eval_loss", 0, 0.2), ("seq2seq", "eval_exact_match", 0.7, 1), ("pretrain_gpt2", "eval_perplexity", 1, 2)],
)
def test_the_default_learns_offline(recipe, metric, low, high):
    lean_train(recipe)
    first, *_, last = records(f"runs/{recipe}/built-in")
    assert low <= last[metric] <= high
    assert not low <= first[metric] <= high


def test_dry_run_counts_marks_the_targets_and_writes_nothing(capsys):
    Path("a.csv").write_text(f"ticket,reply\nhi,00000\nhi,{'long ' * 9}\n{'long ' * 9},lost\n")
    lean_train("sft --data a.csv --columns prompt=ticket completion=reply --max-length 30 --dry-run")
    assert capsys.readouterr().out.splitlines() == [
        "Data: 2 rows, 56 tokens, 16 targets; 1 rows cut, 1 left out",
        "  1 (first: row 2): no target lies within the first 30 tokens (--max-length)",
        "user: hi<eos>assistant: ⟦00000<eos>⟧",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("seq2seq --data seq2seq.jsonl", "Data: 50 rows, 600 tokens, 650 targets"),
        (
            "pretrain_gpt2 --data pretrain_gpt2.jsonl --max-length 31 --eval-rows 0",
            "50 rows, 1,550 tokens, 1,500 targets",
        ),
        ("grpo_qwen", "Data: 9,744 rows"),
    ],
)
def test_the_other_dry_runs(command, shown, capsys):
    lean_train(f"{command} --dry-run")
    assert shown in capsys.readouterr().out
    assert not Path("runs").exists()


def test_sft_exports_an_adapter_or_the_same_weights_merged():
    decoder().save_pretrained("base")
    tokenizer().save_pretrained("base")
    command = "sft --model base --data sft.jsonl --eval-data sft.jsonl --eval-rows 4 --lora-rank 2 --lr 0.01"
    lean_train(command)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("runs/sft/base-sft/final")
    lean_train(f"{command} --merge-lora")  # the finished run is only exported again
    merged = transformers.AutoModelForCausalLM.from_pretrained("runs/sft/base-sft/final")
    assert_close(weights(merged), weights(adapted.merge_and_unload()))
    first, *_, last = records("runs/sft/base-sft")
    assert last["step"] == 2
    assert last["eval_loss"] < first["eval_loss"]


def test_exact_match_is_that_of_generate_on_the_exported_model():
    pairs = [{"source": source, "target": target} for source, target in (("a", "x"), ("bbb", "yzy"), ("cc", "zz"))]
    write("pairs.jsonl", [*pairs * 3, {"source": "bbb", "target": "yz"}])  # the output only begins with this target
    lean_train("seq2seq --data pairs.jsonl --eval-data pairs.jsonl --max-steps 50 --output-dir run")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/final")
    saved = transformers.AutoTokenizer.from_pretrained("run/final")
    for pair in pairs:
        output = model.generate(torch.tensor([saved.encode(pair["source"])]), max_new_tokens=8)
        assert saved.decode(output[0], skip_special_tokens=True) == pair["target"]
    assert [line["eval_exact_match"] for line in records("run") if "eval_loss" in line] == [0, 0.9]


def test_pretraining_takes_a_models_config_and_not_its_weights():
    decoder("gpt2", n_positions=16).config.save_pretrained("shape")
    tokenizer().save_pretrained("shape")
    write("a.jsonl", [{"text": f"Line {n:02} of text.."} for n in range(20)])
    lean_train("pretrain_gpt2 --model shape --data a.jsonl --batch-size 8")
    last = records("runs/pretrain_gpt2/shape-a")[-1]
    assert last["step"] == math.ceil(18 * 18 // 16 / 8)
    assert last["eval_perplexity"] == pytest.approx(math.exp(last["eval_loss"]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_parallel_replicas_give_one_processs_result(recipe):
    lean_train(short_run(recipe, "one"))
    lean_train(f"{short_run(recipe, 'two')} --strategy dp --replicas 2")
    assert_close(outcome("two"), outcome("one"))


def run_in(folder, commands):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in commands:
            lean_train(command)


@pytest.mark.slow
def test_sharded_ranks_give_one_processs_result(folder):
    run_ranks(2, run_in, folder, [f"{short_run(recipe, recipe)} --strategy fsdp2" for recipe in RECIPES])
    for recipe in RECIPES:
        lean_train(short_run(recipe, f"{recipe}-one"))
        assert_close(outcome(recipe), outcome(f"{recipe}-one"))


@pytest.mark.slow
def test_bert_to_bert_trains_under_a_deepspeed_file_with_auto_sizes(folder):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    write("zero.json", [{"zero_optimization": zero, "train_batch_size": "auto", "gradient_clipping": "auto"}])
    run_ranks(2, run_in, folder, [f"{short_run('seq2seq', 'two')} --strategy deepspeed --deepspeed-config zero.json"])
    lean_train(short_run("seq2seq", "one"))
    assert_close(outcome("two"), outcome("one"))


@pytest.mark.slow
def test_trls_accelerate_configs_give_one_processs_result(folder):
    names = ["multi_gpu", "fsdp2", "zero3", "offload"]
    for name in names[:3]:
        shutil.copy(TRL / f"{name}.yaml", folder)
    Path("offload.yaml").write_text(Path("zero3.yaml").read_text().replace("device: none", "device: cpu"))
    flags = "--precision fp32 --accelerate-config"
    run_ranks(2, run_in, folder, [f"{short_run('sft', name)} {flags} {name}.yaml" for name in names])
    lean_train(short_run("sft", "one"))
    for name in names:
        assert_close(outcome(name), outcome("one"))


@pytest.mark.slow
def test_an_accelerate_config_starts_the_ranks():
    Path("ranks.yaml").write_text("distributed_type: MULTI_CPU\nnum_processes: 2\ndebug: true\n")
    result = run_python(["-m", "lean_trainer.cli", *short_run("sft", "two").split(), "--accelerate-config=ranks.yaml"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Data: 50 rows") == result.stderr.count("no effect: debug: true") == 1
    lean_train(short_run("sft", "one"))
    assert_close(outcome("two"), outcome("one"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft --data seq2seq.jsonl", "'source', 'target'"),
        ("seq2seq --data sft.jsonl", "--columns source=THEIRS"),
        ("pretrain_gpt2 --data sft.jsonl", "--columns text=THEIRS"),
        ("sft --data missing.jsonl", "no file missing.jsonl"),
        ("sft --model ./missing", "Can't load the tokenizer"),
        ("seq2seq --model decoder --data seq2seq.jsonl", "not an encoder-decoder"),
        ("sft --model pair --data sft.jsonl", "not a decoder"),
    ],
)
def test_a_wrong_input_is_an_error_that_names_it(command, message):
    for name, model in (("decoder", decoder()), ("pair", builtin.small_bert_to_bert(tokenizer(), 0))):
        model.save_pretrained(name)
        tokenizer().save_pretrained(name)
    with pytest.raises(SystemExit, match=message):
        lean_train(command)


@pytest.mark.slow
def test_a_default_yields_to_a_deepspeed_file_and_a_typed_flag_contradicts_it():
    sections = {"train_batch_size": 25, "optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
    write("zero.json", [sections])
    run_ranks(1, with_a_deepspeed_file, Path.cwd())
    settings = json.loads(Path("run/config.json").read_text())
    assert (settings["batch_size"], settings["optim"], settings["lr"]) == (25, "sgd", 0.5)


def with_a_deepspeed_file(folder):
    command = "sft --data sft.jsonl --output-dir run --device cpu --strategy deepspeed --deepspeed-config zero.json"
    for typed in ("--batch-size 32", "--lr 2e-5", "--lr 3e-3", "--optim adamw"):  # each equals a default
        with pytest.raises(SystemExit, match="contradicts"):
            run_in(folder, [f"{command} {typed}"])
    run_in(folder, [command])


def test_a_config_knows_what_it_was_given():
    config = dataclasses.replace(TrainConfig(batch_size=32), seed=3).with_defaults(batch_size=4, seed=5, lr=0.1)
    assert (config.batch_size, config.seed, config.lr) == (32, 3, 0.1)
    for same in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert [same.is_set(name) for name in ("batch_size", "seed", "lr", "eps")] == [True, True, False, False]
    filled = config.filled(SingleDevice(device="cpu"), batch_size=8, lr=0.2)
    assert (filled.batch_size, filled.lr, filled.precision) == (32, 0.2, "fp32")
    assert filled.filled(SingleDevice(device="cpu"), lr=0.3) == filled
    assert TrainConfig(lr=None, batch_size=None).filled(SingleDevice(device="cpu"), lr=0.2).batch_size == 32
    assert TrainConfig(max_steps=None).filled(SingleDevice(device="cpu"), max_steps=9).max_steps is None
    with pytest.raises(UsageError, match="no field rate"):
        config.with_defaults(rate=1)


@pytest.mark.download
def test_t5_small_learns_a_correction():
    write("a.jsonl", [{"source": f"correct: He {verb} it.", "target": f"He {verb}s it."} for verb in ("see", "want")])
    lean_train("seq2seq --model google-t5/t5-small --data a.jsonl --eval-data a.jsonl --max-steps 3 --output-dir run")
    first, *_, last = records("run")
    assert last["eval_loss"] < first["eval_loss"]
