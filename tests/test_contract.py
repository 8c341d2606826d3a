"""Every strategy gives one plain PyTorch process's results. Each layout's ranks start once, and run every scenario."""

from functools import cache
from unittest import mock

import pytest
from helpers import (
    adamw,
    assert_close,
    batches_of,
    decoder,
    plain_dpo_train,
    plain_logits,
    plain_logprobs,
    plain_loss,
    plain_train,
    preference_rows,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks
from transformers import AutoModelForCausalLM

from lean_trainer import Learner, TrainConfig, Trainer
from lean_trainer.kernels import cpu
from lean_trainer.rl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

# Steps of 5, 5 and 1 rows: uneven shares, and in the last step ranks with none.
ROWS, HELD_OUT = token_rows(11), token_rows(7, seed=1)
UNLABELLED = [{"input_ids": row["input_ids"]} for row in HELD_OUT]
PROMPTS = [{"prompt": f"Question {'x' * number}?"} for number in range(4)]
# Qwen2 has biases and tied embeddings. Qwen3 has q/k norms and a head of its own.
RUNS = {"sgd": ("qwen3", sgd, {"micro_batch_size": 1}), "adamw": ("qwen2", adamw, {"activation_checkpointing": True})}
CLIP = 0.5
PAIRS = preference_rows(4)


def train(strategy, run, folder):
    kind, optimizer, options = RUNS[run]
    config = TrainConfig(batch_size=5, shuffle=False, max_grad_norm=CLIP, **options)
    records, callbacks = [], [lambda _, record: records.append(record)]
    trainer = Trainer(
        decoder(kind), config, train_data=ROWS, strategy=strategy, optimizer=optimizer, callbacks=callbacks
    )
    with mock.patch.object(cpu, "LARGE_BYTES", 1):  # a real vocabulary's buffers are pooled, so these are too
        trainer.fit()
    trainer.export(folder / run)
    state = trainer.learner.optimizer.state.values()
    return {
        "curves": ([record["loss"] for record in records], [record["grad_norm"] for record in records]),
        "weights": dict(trainer.learner.named_weights()),
        "moments": sum(entry["exp_avg"].numel() for entry in state if "exp_avg" in entry),
    }


def top_two(logits):
    return logits.topk(2).values


def infer(strategy):
    seen, model = [], decoder()

    def metrics(predictions, rows):
        seen.append((predictions, rows))
        return {"rows": len(rows)}

    trainer = Trainer(model, TrainConfig(batch_size=3, micro_batch_tokens=25), strategy=strategy, metrics=metrics)
    results = {"evaluation": trainer.evaluate(HELD_OUT), "seen": seen, "tokens": trainer.predict(UNLABELLED)}
    results |= {output: trainer.predict(HELD_OUT, output=output) for output in ("logits", "logprobs")}
    results["function"] = trainer.predict(HELD_OUT, output=top_two)
    lengths = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    trainer.predict([{"input_ids": list(range(64))}])
    local = [getattr(p, "ds_tensor", p.to_local() if hasattr(p, "to_local") else p) for p in model.parameters()]
    return results | {"sequence": max(lengths), "parameters": sum(tensor.numel() for tensor in local)}


def grpo(strategy, loss="dapo", **options):
    completions = []

    def spread(completion_ids):
        completions.extend(completion_ids)
        return [sum(ids) % 7 for ids in completion_ids]

    config = GRPOConfig(batch_size=3, group_size=4, max_new_tokens=6, loss=loss, kl_coefficient=0.1, **options)
    model = decoder("qwen2", eos_token_id=list(range(1, 20)))  # completions end at different lengths
    trainer = GRPOTrainer(
        model, config, tokenizer=tokenizer(), rewards=spread, train_data=PROMPTS, strategy=strategy, optimizer=sgd
    )
    last = trainer.fit()
    everyone = sorted(ids for share in strategy.ranks.collect(completions) for ids in share)
    return {
        "completions": everyone,
        "numbers": [last["loss"], last["reward"], last["kl"]],
        "weights": dict(trainer.learner.named_weights()),
    }


def dpo(strategy):
    config, losses = DPOConfig(batch_size=3, shuffle=False, max_grad_norm=0, micro_batch_size=1), []
    callbacks = [lambda _, record: losses.append(record["loss"])]
    trainer = DPOTrainer(decoder(), config, train_data=PAIRS, strategy=strategy, optimizer=sgd, callbacks=callbacks)
    trainer.fit()
    return losses, dict(trainer.learner.named_weights())


def several_calls(strategy):
    learner = Learner(decoder(), strategy=strategy, optimizer=sgd, max_grad_norm=0.01)
    for rows in (ROWS[:1], [], ROWS[1:4], ROWS[4:]):
        learner.forward_backward(learner.strategy.shard(rows))
        learner.logprobs(learner.strategy.shard(rows))
    return learner.step().grad_norm, dict(learner.named_weights())


def collectives(strategy):
    share = strategy.shard(range(1, 8))
    return strategy.gather(share), strategy.reduce([sum(share), len(share)]), strategy.reduce([max(share)], "max")


def scenarios(layout, folder):
    strategy = LAYOUTS[layout][1]()
    results = {run: train(strategy, run, folder) for run in RUNS}
    results |= {"grpo": grpo(strategy), "gspo": grpo(strategy, "gspo", updates_per_rollout=2, max_steps=2)}
    results["dpo"] = dpo(strategy)
    return results | {"infer": infer(strategy), "calls": several_calls(strategy), "shares": collectives(strategy)}


SLOW = {"zero0", "zero1", "zero3-offload", "zero2-tp2", "zero2-dp2-tp2", "hsdp2x2", "dp2-cp2", "dp2-tp2", "ddp2"}
SLOW |= {"zero2", "dp3"}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in LAYOUTS]
)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return request.param, run_ranks(LAYOUTS[request.param][0], scenarios, request.param, folder), folder


@cache
def plain(run):
    model = decoder(RUNS[run][0])
    return plain_train(model, batches_of(ROWS, 5), RUNS[run][1], CLIP), model


@pytest.mark.parametrize("run", RUNS)
def test_training(job, run):
    curves, model = plain(run)
    start = weights(decoder(RUNS[run][0]))
    assert min(curves[1]) > CLIP
    assert all((tensor - start[name]).abs().max() > 1e-4 for name, tensor in weights(model).items())
    for rank in job[1]:
        assert_close(rank[run]["curves"], curves)
        assert_close(rank[run]["weights"], weights(model))


@pytest.mark.parametrize("run", RUNS)
def test_export(job, run):
    exported, model = AutoModelForCausalLM.from_pretrained(job[2] / run), plain(run)[1]
    assert exported.config.architectures == [type(model).__name__]
    assert_close(weights(exported), weights(model))  # a tied weight is one parameter in both


def test_evaluation_and_prediction(job):
    model = decoder()
    logits = [plain_logits(model, row) for row in HELD_OUT]
    for result in (rank["infer"] for rank in job[1]):
        assert_close(result["evaluation"], {"loss": plain_loss(model, HELD_OUT).item(), "rows": 7.0})
        ((predictions, rows),) = result["seen"]
        assert rows == HELD_OUT
        assert_close([predictions, result["tokens"]], [[row.argmax(-1) for row in logits]] * 2)
        assert_close(result["logits"], logits)
        assert_close(result["function"], [top_two(row) for row in logits])
        assert_close(result["logprobs"], [plain_logprobs(model, row) for row in HELD_OUT])


@cache
def one_process_grpo(run):
    options = {"grpo": {}, "gspo": {"loss": "gspo", "updates_per_rollout": 2, "max_steps": 2}}[run]
    return grpo(LAYOUTS["single"][1](), **options)


@pytest.mark.parametrize("run", ["grpo", "gspo"])
def test_two_grpo_steps(job, run):
    expected = one_process_grpo(run)
    assert len({len(ids) for ids in expected["completions"]}) > 2
    assert expected["numbers"][2] > 1e-4  # the policy has left its reference
    for rank in job[1]:
        assert rank[run]["completions"] == expected["completions"]
        assert_close(rank[run]["numbers"], expected["numbers"])
        assert_close(rank[run]["weights"], expected["weights"])


def test_dpo_with_one_pair_to_a_micro_batch(job):
    model = decoder()
    losses = plain_dpo_train(model, batches_of(PAIRS, 3), beta=0.1)
    for rank in job[1]:
        assert_close(rank["dpo"], (losses, weights(model)))


def test_several_calls_equal_one(job):
    model = decoder()
    _, (norm,) = plain_train(model, [ROWS], sgd, 0.01)
    for rank in job[1]:
        assert_close(rank["calls"], (norm, weights(model)))


def test_gather_and_reduce_count_each_share_once(job):
    for rank in job[1]:
        assert rank["shares"] == ([1, 2, 3, 4, 5, 6, 7], [28, 7], [7])


def test_it_really_shards(job):
    layout, ranks, _ = job
    whole = {kind: sum(p.numel() for p in decoder(kind).parameters()) for kind in ("qwen2", "qwen3")}
    # Under tensor parallelism the embeddings, a large part of so small a model, may stay whole.
    cut = {"fsdp2": 0.51, "hsdp2x2": 0.51, "cp2": 0.51, "dp2-cp2": 0.26, "zero3": 0.51, "zero3-offload": 0.51}
    cut |= {"tp2": 0.72, "dp2-tp2": 0.72, "zero2-tp2": 0.72, "zero2-dp2-tp2": 0.72}
    moments = cut | {"zero1": 0.51, "zero2": 0.51, "zero2-dp2-tp2": 0.36}
    for rank in ranks:
        assert 0 < rank["infer"]["parameters"] <= cut.get(layout, 1) * whole["qwen3"]
        assert 0 < rank["adamw"]["moments"] <= moments.get(layout, 1) * whole["qwen2"]
        assert rank["infer"]["sequence"] == (32 if "cp2" in layout else 64)
