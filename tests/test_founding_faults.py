"""The five faults of HF Trainer that this project exists for, each set up as its users had it."""

import json
import sys
from functools import cache

import pytest
import torch
import transformers
from helpers import (
    VOCABULARY,
    Regressor,
    assert_close,
    batches_of,
    decoder,
    plain_logits,
    plain_train,
    randomize,
    regression_loss,
    regression_rows,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks
from torch import nn

from lean_trainer import DP, FSDP2CP, TP, DeepSpeedZeRO, ModelLoss, SingleDevice, TrainConfig, Trainer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

FROM_THE_FILE = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-5, "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 5e-4, "warmup_max_lr": 1e-3, "warmup_num_steps": 2, "total_num_steps": "auto"},
    },
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
}
RATES = [5e-4, 1e-3, 1e-3, 7.5e-4]  # what that schedule gives in a run of four steps


def scheduled_adamw(parameters):
    optimizer, rates = torch.optim.AdamW(parameters, eps=1e-5, weight_decay=0.0), iter(RATES)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=next(rates)))
    return optimizer


# F1: under DeepSpeed one branch never prepared the model, so sampling met weights on another device.


def sample_around_steps(layout, from_file):
    if from_file and layout != "single":
        strategy = DeepSpeedZeRO(stage=int(layout[-1]), config=FROM_THE_FILE, device="cpu")
        settings, optimizer = {}, None
    else:
        strategy, optimizer = LAYOUTS[layout][1](), None if from_file else sgd
        settings = {"lr": 1e-3, "eps": 1e-5, "warmup_lr": 5e-4, "final_lr": 5e-4} if from_file else {}
        settings |= {"schedule": "linear", "warmup": 2, "warmup_shape": "log"}
    prepared, prepare, rewards = [], strategy.prepare, []
    strategy.prepare = lambda *args, **kwargs: prepared.append(prepare(*args, **kwargs))
    prompts = [{"prompt": "a" * length} for length in (1, 2, 3)]
    trainer = GRPOTrainer(
        decoder("qwen2", eos_token_id=list(range(1, 30))),  # so that the ranks' completions end at different tokens
        GRPOConfig(batch_size=3, group_size=3, max_new_tokens=5, max_steps=3, eval_every=1, **settings),
        tokenizer=tokenizer(),
        rewards=lambda completion_ids: [sum(ids) for ids in completion_ids],
        train_data=prompts,
        eval_data=prompts,
        strategy=strategy,
        optimizer=optimizer,
        callbacks=[lambda _, record: rewards.append((record["step"], record["eval_reward"], record.get("lr", 0.0)))],
    )
    trainer.fit()
    assert len(prepared) == 1
    assert [step for step, *_ in rewards] == [0, 1, 2, 3]
    return rewards, dict(trainer.learner.named_weights())


@cache
def in_one_process(from_file):
    return sample_around_steps("single", from_file)


# By the reference, by the cases with a file, or by a larger layout of the same kind.
COVERED = {"single", "zero0", "zero1", "zero2", "zero3", "ddp2", "zero2-tp2"}


@pytest.mark.parametrize(
    ("layout", "from_file"),
    [
        ("zero3", True),
        ("zero2", False),
        *(pytest.param(f"zero{stage}", True, marks=pytest.mark.slow) for stage in range(3)),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in LAYOUTS if name not in COVERED),
    ],
)
def test_f1_sampling_works_before_the_first_step_and_between_steps(layout, from_file):
    for result in run_ranks(LAYOUTS[layout][0], sample_around_steps, layout, from_file):
        assert_close(result, in_one_process(from_file))


# F2: ZeRO-2 with AutoTP crashed when saving Qwen2.5, whose q, k and v have biases.


def save_under_autotp(folder):
    results = {}
    for precision, save_every in (("fp32", 1), ("bf16", 1), ("bf16", None)):
        output = str(folder / f"{precision}-{save_every}")
        config = TrainConfig(output_dir=output, batch_size=3, shuffle=False, precision=precision, save_every=save_every)
        strategy = DeepSpeedZeRO(config=folder / "autotp.json", device="cpu")
        exports = [lambda trainer, record: trainer.export(folder / f"{trainer.config.precision}-step-{record['step']}")]
        options = {"strategy": strategy, "callbacks": exports if save_every else []}
        trainer = Trainer(decoder("qwen2"), config, train_data=token_rows(12), **options)
        trainer.fit()
        results[precision, save_every] = dict(trainer.learner.named_weights())
    assert trainer.model.model.layers[0].self_attn.q_proj.bias.shape == (16,)
    assert_close(results["bf16", 1], results["bf16", None], 0)


def test_f2_saving_under_autotp_gives_whole_tensors_and_changes_nothing(tmp_path):
    zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 2e8, "offload_optimizer": {"device": "cpu"}}
    sections = {"zero_optimization": zero | {"gather_16bit_weights_on_model_save": True}}
    sections |= {"tensor_parallel": {"autotp_size": 2}, "bf16": {"enabled": "auto"}}
    (tmp_path / "autotp.json").write_text(json.dumps(FROM_THE_FILE | sections))
    run_ranks(2, save_under_autotp, tmp_path)
    for steps, export in ((2, "fp32-step-2"), (4, "fp32-1/final")):
        model = decoder("qwen2")
        plain_train(model, batches_of(token_rows(12), 3)[:steps], scheduled_adamw, 1.0)
        assert_close(weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / export)), weights(model))


# F3: with cp=2, predicting 8 rows of 512 tokens gave 16 rows. TP repeated rows too.


class LongRows(torch.utils.data.Dataset):
    def __init__(self, count, labelled):
        self.ids = torch.randint(2, VOCABULARY, (count, 512), generator=torch.Generator().manual_seed(0))
        self.columns = ("input_ids", "labels") if labelled else ("input_ids",)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return dict.fromkeys(self.columns, self.ids[index])


def predict_long_rows(kind):
    strategy = FSDP2CP(cp=2, device="cpu") if kind == "cp" else TP(tp=2, device="cpu")
    for precision in ("fp32", "bf16"):
        model, plain, lengths = decoder().bfloat16(), decoder().bfloat16().float(), []
        config = TrainConfig(batch_size=4, micro_batch_size=1, precision=precision)
        trainer = Trainer(model, config, strategy=strategy, collate=transformers.default_data_collator)
        model.model.norm.register_forward_pre_hook(lambda _, inputs, to=lengths: to.append(inputs[0].shape[1]))
        for rows in (LongRows(8, labelled=True), LongRows(7, labelled=False)):
            with torch.no_grad():
                expected = torch.stack([plain_logits(plain, row) for row in rows])
            logits = torch.stack(trainer.predict(rows, output="logits"))
            assert logits.shape == (len(rows), 512, VOCABULARY)
            if precision == "fp32":
                assert_close(logits, expected)
            else:
                assert ((logits - expected).norm(dim=(1, 2)) < 0.02 * expected.norm(dim=(1, 2))).all()
        assert set(lengths) == {256 if kind == "cp" else 512}


@pytest.mark.parametrize("kind", ["cp", pytest.param("tp", marks=pytest.mark.slow)])
def test_f3_predictions_come_back_once_each_whole_and_in_order(kind):
    run_ranks(2, predict_long_rows, kind)


# F4: filling a DeepSpeed config read `config.hidden_size`, which an encoder-decoder lacks.


def bert_to_bert():
    shared = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    shared |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 32}
    halves = [transformers.BertConfig(hidden_size=size, **shared) for size in (16, 24)]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomize(transformers.EncoderDecoderModel(config))


PAIRS = [{"input_ids": row["input_ids"], "labels": row["input_ids"][:2:-1]} for row in token_rows(12)]


def pair_loss(model, rows):
    losses = [model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss * len(row["labels"]) for row in rows]
    return sum(losses) / sum(len(row["labels"]) for row in rows)


def train_with_auto_sizes(stage):
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu", "pin_memory": True}} | dict.fromkeys(sizes, "auto")
    sections = {"zero_optimization": zero, "fp16": {"enabled": "auto"}, "wandb": {"enabled": True, "project": "p"}}
    sys.modules["wandb"] = None  # starting the tracker would fail
    cases = ((bert_to_bert, PAIRS, pair_loss, 24), (Regressor, regression_rows(12), regression_loss, 5))
    for build, rows, loss, width in cases:
        strategy, plain = DeepSpeedZeRO(config=FROM_THE_FILE | sections, device="cpu"), build()
        trainer = Trainer(build(), TrainConfig(batch_size=3, shuffle=False), train_data=rows, strategy=strategy)
        trainer.fit()
        plain_train(plain, batches_of(rows, 3), scheduled_adamw, 1.0, loss)
        assert strategy.engine.zero_reduce_bucket_size() == width**2
        assert_close({name: strategy.weight(name) for name in weights(plain)}, weights(plain))


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_f4_auto_sizes_need_no_hidden_size(stage):
    run_ranks(2, train_with_auto_sizes, stage)


# F5: DataParallel, switched on unasked, crashed splitting a 0-dim token count while training GPT-2.


def test_f5_data_parallel_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a CUDA build may derive it from the count
    trainer = Trainer(decoder("gpt2"), TrainConfig())
    assert type(trainer.strategy) is SingleDevice
    assert not any(isinstance(module, nn.DataParallel) for module in trainer.strategy.module.modules())


@pytest.mark.parametrize("counted", [False, True])
def test_f5_gpt2_trains_under_data_parallel(counted):
    rows = [{"input_ids": row["input_ids"]} for row in token_rows(10)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)

    def with_count(rows):
        batch = collator(rows)
        return {**batch, "num_items_in_batch": (batch["labels"][:, 1:] != -100).sum()}

    options = {"objective": ModelLoss(with_count)} if counted else {"collate": collator}
    config, plain = TrainConfig(batch_size=5, shuffle=False), decoder("gpt2")
    trainer = Trainer(
        decoder("gpt2"), config, train_data=rows, strategy=DP(devices=["cpu"] * 2), optimizer=sgd, **options
    )
    trainer.fit()
    plain_train(plain, batches_of(rows, 5), sgd, 1.0)
    assert_close(weights(trainer.model), weights(plain))
    assert_close(trainer.predict(rows, output="logits"), [plain_logits(plain, row).detach() for row in rows])
