"""An environment, scripted samplers and a trainer, for the tests of episodes and of lag."""

import random

import torch
from helpers import decoder, tokenizer

from lean_trainer.rl import Completion, GRPOConfig, GRPOTrainer, Turn

EOS = 1
ROWS = [{"prompt": [{"role": "user", "content": f"Q{'?' * n}"}], "secret": n} for n in range(6)]


def ids_of(text):
    return tokenizer()(text)["input_ids"]


class Guess:
    """It ends after one to three turns, and its answers have several lengths."""

    def __init__(self, row):
        self.secret, self.turns = row["secret"], 0

    def step(self, reply):
        self.turns += 1
        value = sum(map(ord, reply)) + self.secret
        message = {"role": "user", "content": "No" + "." * (value % 4)}
        return Turn([message], reward=value % 5 / 4, done=value % 3 == 0)


class Seeded:
    """Its tokens come from the seed alone. It keeps each call."""

    def __init__(self):
        self.calls = []

    def load_weights(self, named_tensors):
        pass

    def sample(self, prompts, settings, seeds):
        groups = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            generator = random.Random(seed)
            replies = [generator.choices(range(40, 120), k=generator.randint(1, 4)) for _ in range(settings.group_size)]
            replies = [[*ids, EOS][: settings.max_new_tokens] for ids in replies]
            groups.append([Completion(ids, [-4.0] * len(ids), ids[-1] == EOS) for ids in replies])
            self.calls += [(prompt, ids) for ids in replies]
        return groups


class Says(Seeded):
    """Each episode gives these replies in turn."""

    def __init__(self, own_tokenizer, *replies):
        super().__init__()
        self.replies = [own_tokenizer.encode(r, add_special_tokens=False) if isinstance(r, str) else r for r in replies]
        self.turn_after = {}

    def sample(self, prompts, settings, seeds):
        groups = []
        for prompt in prompts:
            turn = max((n for seen, n in self.turn_after.items() if tuple(prompt[: len(seen)]) == seen), default=0)
            ids = self.replies[turn]
            self.turn_after[(*prompt, *ids)] = turn + 1
            self.calls.append((prompt, ids))
            groups.append([Completion(ids, [-4.0] * len(ids), True)] * settings.group_size)
        return groups


def spread(completion_ids):
    return [float(sum(ids) % 7) for ids in completion_ids]


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


def trainer_for(model=None, **options):
    own = {"tokenizer": tokenizer(), "train_data": ROWS, "optimizer": plain_sgd}
    names = ["tokenizer", "train_data", "eval_data", "rewards", "environment", "tools", "response_template"]
    names += ["sampler", "strategy", "optimizer", "callbacks", "agent", "keep", "curriculum"]
    names += [name for name in ("loss", "advantages") if callable(options.get(name))]
    own |= {name: options.pop(name) for name in names if name in options}
    settings = {"batch_size": 3, "group_size": 4, "max_new_tokens": 5, "max_grad_norm": 0, "shuffle": False}
    if "normalization" in options:  # the config's `loss`, beside a function of that name
        options["loss"] = options.pop("normalization")
    return GRPOTrainer(model or decoder(), GRPOConfig(**settings | options), **own)


def records_of(trainer):
    records = []
    trainer.callbacks.append(lambda _, record: records.append(record))
    trainer.fit()
    return records


def trained_rows(trainer):
    """Every row that `fit` learns from."""
    rows, learn = [], trainer.learner.forward_backward
    trainer.learner.forward_backward = lambda own, *args, **options: (rows.extend(own), learn(own, *args, **options))[1]
    trainer.fit()
    return rows
