"""GRPO against TRL's GRPOTrainer, and its rewards, advantages and sampler protocol."""

import asyncio
import functools
import itertools
import json
import math
import multiprocessing
import re

import pytest
import torch
from helpers import (
    adamw,
    assert_close,
    decoder,
    plain_logprobs,
    plain_train,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from ranks import CONTEXT, run_ranks

from lean_trainer import TrainingError, UsageError
from lean_trainer.models import add_lora
from lean_trainer.rl import Completion, GRPOConfig, GRPOTrainer, group_advantages, importance_weights, kl_penalty

PROMPTS = [
    {"prompt": "Two and two?", "answer": "4"},
    {"prompt": "One?", "answer": "1"},
    {"prompt": "None?", "answer": "0"},
]
EOS = 1
# By the prompt's length. The last group's rewards are equal, and each group has a completion that was cut off.
SCRIPT = {
    12: [[9, 8, EOS], [7, EOS], [5, 6, 7, 8, 9], [9, 9, 9, EOS]],
    4: [[EOS], [20, 21, 22, 23, 24], [30, 31, EOS], [40, 41, 42, 43, EOS]],
    5: [[14, EOS], [7, 7, EOS], [7, 7, 7, 7, 15], [21, 7, EOS]],
}


class Scripted:
    def __init__(self, script=SCRIPT):
        self.script = script

    def load_weights(self, named_tensors):
        pass

    def sample(self, prompts, settings, seeds):
        return [[Completion(ids, [-5.0] * len(ids), ids[-1] == EOS) for ids in self.script[len(p)]] for p in prompts]


def spread(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def fast_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


def trainer_for(rewards=spread, model=None, data=PROMPTS, **options):
    extras = {key: options.pop(key) for key in ("sampler", "strategy", "optimizer", "callbacks") if key in options}
    config = GRPOConfig(**{"batch_size": 3, "group_size": 4, "max_new_tokens": 5, "max_grad_norm": 0} | options)
    if not config.max_lag and isinstance(extras.get("sampler", Scripted()), Scripted):
        config = config.with_defaults(importance_cap=0)  # its log-probabilities are made up
    extras = {"sampler": Scripted(), "optimizer": fast_sgd} | extras
    return GRPOTrainer(model or decoder(), config, tokenizer=tokenizer(), rewards=rewards, train_data=data, **extras)


# Ours, and TRL's. Three updates on one rollout bring in ratios, clipping and the KL term.
LOSSES = {
    "dapo": ({"clip_high": 0.28, "mask_cut_off": True}, {"epsilon_high": 0.28, "mask_truncated_completions": True}),
    "grpo": ({"kl_coefficient": 0.2, "temperature": 0.7}, {"beta": 0.2, "temperature": 0.7}),
    "dr_grpo": ({"scale_advantages": False}, {"scale_rewards": "none"}),
    "cispo": ({"clip_high": 0.1}, {"epsilon_high": 1.1}),
    "gspo": (
        {"mask_cut_off": True},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "mask_truncated_completions": True},
    ),
}


def ours(loss, make_strategy=None):
    history = []

    def note(trainer, record):
        history.append((dict(trainer.learner.named_weights()), record["clipped_share"]))

    options = {"strategy": make_strategy and make_strategy(), "callbacks": [note]}
    trainer_for(loss=loss, updates_per_rollout=3, **LOSSES[loss][0], **options).fit()
    return history


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_trls_gradients(loss, tmp_path):
    import datasets
    import transformers
    import trl

    history = []

    class Note(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            history.append(weights(model))

    def rollout(prompts, trainer):
        prompt_ids = tokenizer()(prompts)["input_ids"]
        completion_ids = [SCRIPT[len(ids)][index % 4] for index, ids in enumerate(prompt_ids)]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    decoder().save_pretrained(tmp_path / "model")
    options = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 5, "max_steps": 3}
    options |= {"num_iterations": 3, "max_grad_norm": 0, "save_strategy": "no", "report_to": [], "loss_type": loss}
    trl.GRPOTrainer(
        str(tmp_path / "model"),
        reward_funcs=spread,
        args=trl.GRPOConfig(tmp_path / "out", **options | LOSSES[loss][1]),
        train_dataset=datasets.Dataset.from_list(PROMPTS),
        processing_class=tokenizer(),
        rollout_func=rollout,
        callbacks=[Note()],
    ).train()
    actual, clipped = zip(*ours(loss), strict=True)
    assert_close(list(actual), history)  # plain SGD: each step is its gradient
    assert clipped[0] == 0 < clipped[2]


@functools.cache
def every_loss(make_strategy):
    return {loss: ours(loss, make_strategy) for loss in LOSSES}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp3", "cp2"])
def test_each_loss_is_the_same_under_each_strategy(layout):
    """With uneven shares of the rows, and with rows that are split. test_contract.py has two losses in every layout."""
    assert_close(run_ranks(LAYOUTS[layout][0], every_loss, LAYOUTS[layout][1])[-1], every_loss(None))


def test_advantages():
    assert group_advantages([0.35] * 8) == [0.0] * 8
    for missing in (None, math.nan, math.inf):
        assert group_advantages([1, 0, missing, 1], scale=False) == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])
    assert group_advantages([1.0, 3.0]) == pytest.approx([-1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_masked_gap_of_200_leaves_the_kl_and_its_gradient_finite(sign):
    logprobs = torch.tensor([-1.0, -201.0], requires_grad=True)
    kl = (kl_penalty(logprobs, logprobs.detach() + torch.tensor([0, sign * 200])) * torch.tensor([1, 0])).sum()
    kl.backward()
    assert kl == 0
    assert logprobs.grad.tolist() == [0, 0]


def test_importance_weights_are_truncated_and_reach_the_update():
    assert_close(
        importance_weights(torch.tensor([0.1, 0.9]).log(), torch.tensor([0.2, 0.2]).log(), cap=2),
        torch.tensor([0.5, 2]),
    )
    # Every ratio is far above so low a cap.
    assert trainer_for(importance_cap=1e-3).fit()["grad_norm"] == pytest.approx(1e-3 * trainer_for().fit()["grad_norm"])

    # Under a high cap each token gets its own ratio, the trainer's probability over the sampler's.
    def loss(model, _):
        prompt, values = tokenizer()(PROMPTS[0]["prompt"])["input_ids"], []
        for ids, advantage in zip(SCRIPT[12], group_advantages(spread(SCRIPT[12])), strict=True):
            logprobs = plain_logprobs(model, {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids})
            values.append(-advantage * (logprobs.detach() + 5).exp() * logprobs)
        return torch.cat(values).mean()

    trainer, model = trainer_for(data=PROMPTS[:1], importance_cap=1e3), decoder()
    trainer.fit()
    plain_train(model, [None], fast_sgd, loss=loss)
    assert_close(weights(trainer.model), weights(model))


def test_a_cut_off_completion_is_masked_but_its_length_is_logged():
    script, model = {12: [[9, 8, EOS], [5] * 8]}, decoder()
    options = {"group_size": 2, "max_new_tokens": 8, "mask_cut_off": True, "scale_advantages": False}
    record = trainer_for(lambda completions: [1, 0], data=PROMPTS[:1], sampler=Scripted(script), **options).fit()
    prompt = tokenizer()(PROMPTS[0]["prompt"])["input_ids"]
    (0.5 * plain_logprobs(model, {"input_ids": [*prompt, 9, 8, EOS]})[-3:].sum() / 3).backward()
    assert record["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), 1e-5
    )
    assert (record["completion_length"], record["cut_off_share"]) == (5.5, 0.5)


def test_a_group_with_no_signal_costs_no_pass():
    trainer, targets = trainer_for(), []
    trainer.model.lm_head.register_forward_pre_hook(lambda _, inputs: targets.append(len(inputs[0])))
    assert trainer.fit()["no_signal_share"] == 1 / 3
    assert sum(targets) == sum(len(ids) for length in (12, 4) for ids in SCRIPT[length])


def test_a_step_with_no_signal_applies_zero_gradients():
    record = (trainer := trainer_for(lambda completions: [0.35] * 12, optimizer=adamw)).fit()
    assert (record["grad_norm"], record["skipped_steps"]) == (0, 0)
    assert_close(weights(trainer.model), {name: t * (1 - 1e-4) for name, t in weights(decoder()).items()}, 1e-7)


@pytest.mark.parametrize(("steps", "counts"), [(21, ["10", "20"]), (2, ["2"])])
def test_a_run_with_no_signal_says_so_with_a_sample(steps, counts, capsys):
    script = {12: [[30, 94, EOS]] * 2}  # an escape character, and a bracket
    options = {"data": PROMPTS[:1], "sampler": Scripted(script), "group_size": 2, "max_steps": steps}
    trainer_for(lambda completions: [0.5] * 2, **options).fit()
    said = capsys.readouterr().err
    assert re.findall(r"No signal to learn from in the last (\d+)", said) == counts
    assert "the same reward" in said and "'Two and two?'" in said and r"'\x1b['" in said


def test_a_run_with_a_signal_now_and_then_is_left_in_peace(capsys):
    calls = itertools.count()
    trainer_for(lambda completions: [float(next(calls) % 9 == 0)] + [0] * 11, max_steps=12).fit()
    assert "No signal" not in capsys.readouterr().err


def test_the_cache_budget_reaches_the_built_in_sampler_and_no_other():
    with pytest.raises(UsageError, match="--sampler-cache-gib"):
        trainer_for(sampler=None, sampler_cache_gib=1e-9).fit()
    with pytest.raises(UsageError, match="built-in sampler"):
        trainer_for(sampler_cache_gib=1.0)


def test_rewards_may_be_several_weighted_async_and_missing(tmp_path, capsys):
    async def judge(prompts, completions, answer):
        await asyncio.sleep(0)
        assert prompts[0][0]["role"] == "user"
        assert completions[0][0]["role"] == "assistant"
        return [float(answer[0]), None, math.nan, math.inf]

    def length(completion_ids):
        return torch.tensor([len(ids) for ids in completion_ids])

    data = [{"prompt": [{"role": "user", "content": "1234567"}], "answer": "4"}]
    options = {"reward_weights": (2.0, 0.5), "output_dir": str(tmp_path), "epochs": 2}
    record = trainer_for([judge, length], data=data, **options).fit()
    assert (record["reward/judge"], record["reward/length"], record["rewards_not_finite"]) == (1, 3.5, 2)
    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [line["reward"] for line in lines] == [9.5, None, None, None] * 2
    assert capsys.readouterr().err.count("NaN or infinity") == 1


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda completions, trainer_state: [], UsageError, "requires 'trainer_state'"),
        (lambda completions: [1.0], TrainingError, "returned 1 values for 12 completions"),
        (lambda completions: 1.0, TrainingError, "must return a list"),
        (lambda completions: 1 / 0, TrainingError, r"raised ZeroDivisionError.*test_grpo.py:\d+"),
    ],
)
def test_a_bad_reward_is_named(reward, error, message):
    with pytest.raises(error, match=f"<lambda> {message}"):
        trainer_for(reward).fit()


def test_a_bad_prompt_is_named():
    with pytest.raises(UsageError, match=r"Row 1 of train_data: .*`prompt`.*question"):
        trainer_for(data=[PROMPTS[0], {"question": "?"}]).fit()
    with pytest.raises(UsageError, match=r"Row 0 of train_data: .*positions"):
        trainer_for(max_new_tokens=5000).fit()


def lora_run(make_strategy, copy):
    model = add_lora(decoder(), 2)
    if copy:  # an adapter that isn't quite new needs a second learner
        next(p for name, p in model.named_parameters() if "lora_B" in name).data[0, 0] = 1e-30
    trainer = trainer_for(model=model, kl_coefficient=0.5, epochs=3, strategy=make_strategy())
    assert (trainer.reference is not None) == copy
    return trainer.fit()["kl"], dict(trainer.learner.named_weights())


@pytest.mark.parametrize("layout", ["single", *(pytest.param(n, marks=pytest.mark.slow) for n in ("cp2", "zero3"))])
def test_a_new_adapter_turned_off_is_the_reference(layout):
    expected = lora_run(LAYOUTS["single"][1], True)
    assert expected[0] > 1e-3
    assert_close(run_ranks(LAYOUTS[layout][0], lora_run, LAYOUTS[layout][1], False)[-1], expected)


def engine(pipe):
    """An inference engine of a user's own. It starts from other weights."""
    model = decoder("qwen2", seed=5).eval()
    while message := pipe.recv():
        if message[0] == "weight":
            model.get_parameter(message[1]).data.copy_(torch.from_numpy(message[2]))
            continue
        _, prompt, settings, seed = message
        torch.manual_seed(seed)
        rows = model.generate(
            torch.tensor([prompt] * settings.group_size), do_sample=True, max_new_tokens=3, min_new_tokens=3
        )
        pipe.send(
            [
                Completion(ids[-3:], plain_logprobs(model, {"input_ids": ids})[-3:].tolist(), False)
                for ids in rows.tolist()
            ]
        )


class Remote:
    def __init__(self, pipe):
        self.pipe, self.learner, self.gaps = pipe, None, []

    def load_weights(self, named_tensors):
        for name, tensor in named_tensors:
            self.pipe.send(("weight", name, tensor.numpy()))

    def sample(self, prompts, settings, seeds):
        groups = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            self.pipe.send(("sample", prompt, settings, seed))
            assert self.pipe.poll(120)
            groups.append(self.pipe.recv())
            own = self.learner.logprobs([{"input_ids": prompt + c.token_ids} for c in groups[-1]])
            self.gaps += [(o[-3:] - torch.tensor(c.logprobs)).abs().max() for o, c in zip(own, groups[-1], strict=True)]
        return groups


@pytest.mark.parametrize("rank", [0, 2])
def test_a_sampler_in_another_process_follows_the_policy(rank):
    here, there = multiprocessing.Pipe()
    process = CONTEXT.Process(target=engine, args=(there,), daemon=True)
    process.start()
    sampler = Remote(here)
    trainer = trainer_for(model=add_lora(decoder("qwen2"), rank), sampler=sampler, epochs=3)
    sampler.learner = trainer.learner
    trainer.fit()
    here.send(None)
    process.join()
    assert len(sampler.gaps) == 36
    assert max(sampler.gaps) < 1e-5
    name = "model.layers.0.mlp.up_proj.weight"
    assert (dict(trainer.learner.named_weights())[name] - weights(decoder("qwen2"))[name]).abs().max() > 1e-3
