"""An Algorithm of your own, on-policy distillation. The Trainer adds checkpoints, logging and signals.

The student samples, a teacher scores each sampled token, and the step follows the gradient of the reverse KL.
"""

from lean_trainer import Algorithm, Learner, Trainer
from lean_trainer.rl import LocalSampler, SamplingSettings


def reverse_kl(logprobs, tokens):
    gap = logprobs.detach() - tokens["teacher"]
    return gap * logprobs, {"kl": gap}


class Distillation(Algorithm):
    def __init__(self, teacher, settings):
        self.teacher_model, self.settings = teacher, settings

    def bind(self, run):
        super().bind(run)
        self.teacher = Learner(self.teacher_model, strategy=run.strategy, precision=run.config.precision)
        self.sampler = LocalSampler(run.learner.model, device=run.strategy.device, dtype=run.learner.dtype)

    def learn(self, batches):
        batch, learner, strategy = next(batches), self.run.learner, self.run.strategy
        self.sampler.load_weights(learner.named_weights())
        own = strategy.shard(list(zip(batch.numbers, batch.rows, strict=True)))
        rows = strategy.broadcast(lambda: self.sample(own))  # a model-parallel group shares its rows
        for row, logprobs in zip(rows, self.teacher.logprobs(rows), strict=True):
            row["teacher"] = logprobs
        return learner.forward_backward(rows, reverse_kl)

    def sample(self, numbered_rows):
        prompts, rows = [row["input_ids"] for _, row in numbered_rows], []
        # Seeds depend on the step and the row, so every layout, and a resumed run, draws the same samples.
        seeds = [hash((self.run.config.seed, self.run.step, number)) for number, _ in numbered_rows]
        for prompt, group in zip(prompts, self.sampler.sample(prompts, self.settings, seeds), strict=True):
            for sample in group:
                rows.append({"input_ids": prompt + sample.token_ids, "labels": [-100] * len(prompt) + sample.token_ids})
        return rows


def distil(student, teacher, prompts, config, strategy):
    """The models share a tokenizer, and each prompt is a row with `input_ids`."""
    ends = student.generation_config.eos_token_id
    ends = tuple(ends) if isinstance(ends, list) else (ends,)
    algorithm = Distillation(teacher, SamplingSettings(group_size=4, max_new_tokens=8, stop_token_ids=ends))
    trainer = Trainer(student, config, algorithm=algorithm, train_data=prompts, strategy=strategy)
    trainer.fit()
    return trainer
