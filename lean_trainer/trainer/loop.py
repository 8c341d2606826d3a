"""The one training loop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lean_trainer.checkpoint.export import require_exportable
from lean_trainer.checkpoint.run import RunFolder
from lean_trainer.data.loader import Loader
from lean_trainer.errors import Interrupted, UsageError, masked_settings
from lean_trainer.learner.learner import DTYPES, Learner, Output, default_objective
from lean_trainer.models.overrides import module_mode
from lean_trainer.models.source import model_identity
from lean_trainer.objectives.base import Collate, Objective
from lean_trainer.report import Reporter
from lean_trainer.runtime.signals import catch_signals, exit_as_error
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory
from lean_trainer.trainer.algorithm import Algorithm, BatchFeed, Record, Run
from lean_trainer.trainer.config import TrainConfig
from lean_trainer.trainer.evaluation import evaluate_alone
from lean_trainer.trainer.optim import (
    default_optimizer,
    group_rates,
    learning_rate,
    needs_total,
    refuse_unused_settings,
)
from lean_trainer.trainer.progress import Progress, Saver
from lean_trainer.trainer.supervised import Metrics, Supervised

Callback = Callable[["Trainer", Record], None]


class Trainer:
    """Runs an `algorithm`, by default supervised learning, over the data.

    `metrics(predictions, rows)` returns a dict. `callback(trainer, record)` runs on every rank after each step.
    """

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        *,
        train_data: Any = None,
        eval_data: Any = None,
        strategy: Strategy | None = None,
        tokenizer: Any = None,
        collate: Collate | None = None,
        objective: Objective | None = None,
        optimizer: OptimizerFactory | None = None,
        algorithm: Algorithm | None = None,
        metrics: Metrics | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        if collate is not None and objective is not None:
            raise UsageError("Pass `collate` to the objective, as in ModelLoss(collate), and not to both.")
        if not isinstance(algorithm, Algorithm | None):
            raise UsageError(
                f"`algorithm` must be an instance of an Algorithm subclass, not {algorithm!r}. "
                "To name the optimizer, set the config's `optim`."
            )
        if algorithm is not None and metrics is not None:
            raise UsageError("`metrics` is for supervised learning. Return them from the algorithm's `evaluate`.")
        masked_settings(vars(config))  # so that no later message shows them
        strategy = strategy or SingleDevice()
        self.config = config = config.filled(strategy, lr=None) if optimizer else config.filled(strategy)
        self.model, self.tokenizer = model, tokenizer
        self.train_data, self.eval_data = train_data, eval_data
        self.callbacks = list(callbacks)
        self._supervised = Supervised(metrics)  # `predict` needs it under any algorithm
        self.algorithm = algorithm or self._supervised

        if config.eval_only:
            optimizer = None
        self._has_own_optimizer = optimizer is not None
        self._trainable_tensors = sum(parameter.requires_grad for parameter in model.parameters())
        if train_data is not None and not config.eval_only:
            optimizer = optimizer or default_optimizer(model, config)
        self.learner = Learner(
            model,
            strategy=strategy,
            optimizer=optimizer,
            objective=objective or default_objective(model, collate),
            max_grad_norm=config.max_grad_norm,
            precision=config.precision,
            micro_batch_tokens=config.micro_batch_tokens,
            micro_batch_size=config.micro_batch_size,
            activation_checkpointing=config.activation_checkpointing,
            compile=config.compile,
            dropout=self.algorithm.dropout,
            seed=config.seed,
        )
        self.strategy = self.learner.strategy
        self._group_rates = group_rates(self.learner.optimizer) if optimizer else []
        if self._has_own_optimizer:
            refuse_unused_settings(config, self.learner.optimizer)

        self.folder = None
        if config.output_dir and not config.eval_only:
            self.folder = RunFolder(Path(config.output_dir), self.strategy.ranks, buffer_gib=config.save_buffer_gib)
        self.progress, self._stopping = Progress(), False
        self._reporter = Reporter(self.strategy, self.folder, () if config.eval_only else config.report_to)
        self._run = run = Run(config, self.learner, self._reporter, lambda: self.progress.step)
        self._supervised.bind(run)
        if algorithm is not None:
            algorithm.bind(run)
        self._saver = Saver(run, self.folder, self.algorithm, self.progress, self.export)

    @exit_as_error()
    def fit(self) -> Record:
        """Train, or resume from the output folder's newest whole checkpoint. Returns the last step's record.

        On a signal or an exception, the last finished step is saved first.
        With `eval_only`, it only evaluates, and returns that record.
        """
        config, progress = self.config, self.progress
        if config.eval_only:
            return self._evaluate_alone()
        loader, eval_settings = self._checked_loader(), self._check_evaluation()
        self._total = self._total_steps(loader)
        self._stopping = progress.stopped = False
        if self.folder or config.merge_lora:
            require_exportable(self.strategy, tokenizer=self.tokenizer, merge_lora=config.merge_lora)
        settings = self._learning_settings(loader) if self.folder else {}
        with ExitStack() as stack:
            stack.enter_context(self.learner.objective.kernels.reusing_memory())
            if self.folder:
                stack.enter_context(self.folder.locked())
                self._saver.resume(settings, self._total)
            self._run.stop_request = stack.enter_context(catch_signals(announce=self.strategy.is_main))
            stack.callback(self.algorithm.close)
            stack.enter_context(module_mode(self.model, training=self.learner.dropout is not False))
            reading = stack.enter_context(closing(loader.batches(progress.cursor, config.epoch_limit)))
            return self._train(BatchFeed(reading, progress.cursor), config.settings() | settings | eval_settings)

    def _train(self, batches: BatchFeed, settings: Record) -> Record:
        """Do what is left of the run. `settings` are what config.json will hold."""
        folder, progress = self.folder, self.progress
        lacks_evaluation = self.eval_data is not None and not progress.is_evaluated
        if folder and folder.is_complete(progress.step, settings) and not lacks_evaluation and self._is_over(batches):
            # An earlier command did it all, so nothing is written. Other held-out rows are only shown.
            record = progress.record
            if self.eval_data is not None and folder.scores_otherwise(settings):
                record = record | self._evaluation()
                self._reporter.show_evaluation(record)
            return record
        self._saver.begin(settings)
        with self._reporter.running(progress.step, self._total, progress.record), self._saver.saving_on_error():
            if self._loop(batches):
                self._finish()
            if self.strategy.ranks.agree(bool(self._run.stop_request)):
                raise Interrupted
        return progress.record

    def _loop(self, batches: BatchFeed) -> bool:
        """Returns true when the run has reached its end, and false when a signal stopped it early."""
        config, progress, ranks = self.config, self.progress, self.strategy.ranks
        self._evaluate_at_start()
        is_last = self._is_over(batches)
        while not is_last:
            record = self._step(batches)
            is_last = self._is_over(batches)
            evaluates = self.eval_data is not None and (is_last or self._is_due(config.eval_every))
            self._log(record, evaluate=evaluates)
            self._saver.poll()
            stopping = ranks.agree(self._stopping or bool(self._run.stop_request))
            progress.require_not_diverged(is_last=is_last)
            if stopping:
                progress.stopped = ranks.agree(self._stopping)
                return is_last or progress.stopped
            if self._is_due(config.save_every) or (evaluates and config.keep_best):
                self._saver.save(background=not is_last)
        return True

    def _step(self, batches: BatchFeed) -> Record:
        progress, started = self.progress, time.perf_counter() - batches.seconds_ahead
        rate, epoch = self._set_learning_rate(), progress.cursor.epoch
        measures = self.algorithm.learn(batches)
        if not isinstance(measures, dict) or not {"weight", "tokens"} <= measures.keys():
            raise UsageError(f"{type(self.algorithm).__name__}.learn must return forward_backward's result.")
        self.strategy.ranks.agree()  # no rank may update if another has failed
        with self._saver.updating():
            result = self.learner.step()
            progress.count(result)
            progress.cursor = batches.cursor
            progress.had_targets |= measures["weight"] > 0
            seconds = time.perf_counter() - started
            record = {"step": progress.step, "epoch": epoch, **measures, "grad_norm": result.grad_norm, "lr": rate}
            del record["weight"]
            record |= {"skipped_steps": progress.skipped, "seconds": seconds}
            if self.strategy.loss_scale:
                record["loss_scale"] = self.strategy.loss_scale.value
            record |= {"tokens_per_second": measures["tokens"] / seconds} | self._reporter.peak_memory()
            progress.record = self.algorithm.after_step(record)
        return progress.record

    def _set_learning_rate(self) -> float:
        """Groups keep the ratios between the rates that they were built with."""
        config, highest = self.config, max(self._group_rates)
        rate = learning_rate(config, highest if config.lr is None else config.lr, self.progress.updates, self._total)
        for group, own in zip(self.learner.optimizer.param_groups, self._group_rates, strict=True):
            group["lr"] = rate * (own / highest if highest else 1)
        return rate

    def _log(self, record: Record, *, evaluate: bool) -> None:
        try:
            record = record | self._evaluation() if evaluate else record
        finally:  # the step is finished and will be saved, even if its evaluation raises
            self.progress.record = record
            self._reporter.log(record)
        metric = (self.config.keep_best or "").partition(":")[2]
        due = self.progress.is_evaluated if metric.startswith("eval_") else record["step"]
        if metric and due and metric not in record:
            raise UsageError(f"keep_best names {metric}, and the metrics are {', '.join(record)}.")
        for callback in self.callbacks:
            callback(self, record)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.progress.step % every == 0

    # Stopping

    def stop(self) -> None:
        """Finish the run after this step, with a last evaluation and the export. One rank's call is enough."""
        self._stopping = True

    def _is_over(self, batches: BatchFeed) -> bool:
        if self.progress.stopped or self.progress.step == self.config.max_steps:
            return True
        return not self.algorithm.has_pending and batches.is_empty()

    def _finish(self) -> None:
        if not self.progress.had_targets:
            raise UsageError(self.algorithm.no_targets_message)
        self._evaluate_if_missing()
        self.algorithm.finish()
        self._saver.finish()

    # Evaluating

    @exit_as_error()
    def evaluate(self, rows: Any = None) -> dict[str, float]:
        """The algorithm's metrics of the rows, by default `eval_data`. Supervised: the mean `loss`, and `metrics`."""
        if rows is None and self.eval_data is None:
            raise UsageError("evaluate() needs rows, or the Trainer's eval_data.")
        if not hasattr(self.algorithm, "evaluate"):
            raise UsageError(
                f"{type(self.algorithm).__name__} has no `evaluate` method. Add one, or pass no eval_data."
            )
        return self.algorithm.evaluate(self.eval_data if rows is None else rows)

    def _evaluation(self) -> Record:
        return {f"eval_{name}": value for name, value in self.evaluate().items()}

    def _evaluate_alone(self) -> Record:
        if self.eval_data is None:
            raise UsageError("eval_only needs held-out rows (--eval-data, eval_data=), and there are none.")
        with closing(self.algorithm):
            settings = self.config.settings() | self._check_evaluation() | self.algorithm.learning_settings()
            return evaluate_alone(self._run, self._reporter, self._evaluation, settings)

    def _evaluate_at_start(self) -> None:
        if self.eval_data is not None and self.config.eval_every and not self.progress.step:
            self._log({"step": 0} | self._evaluation(), evaluate=False)
        elif self._is_due(self.config.eval_every):
            self._evaluate_if_missing()  # the run that is being resumed may have failed in this evaluation

    def _evaluate_if_missing(self) -> None:
        """Evaluate a step that has already been logged. The results get a line of their own."""
        if self.eval_data is not None and not self.progress.is_evaluated:
            evaluation = self._evaluation()
            self.progress.record = self.progress.record | evaluation
            self._reporter.log({"step": self.progress.step} | evaluation)

    @exit_as_error()
    def predict(self, rows: Any, *, output: Output = None) -> list[Tensor]:
        """One unpadded entry per row, in order, on every rank.

        `output` is "tokens" (the arg-max at every position), "logprobs" (of the targets), "logits", or a function of
        the logits that runs before they are gathered. The default is "tokens", or "logits" for a row-level head.
        """
        return self._supervised.predict(rows, output)

    def export(self, path: str | os.PathLike[str], *, merge_lora: bool | None = None) -> None:
        """Write the model and the tokenizer for `from_pretrained`. A peft model gives its adapter, unless merged."""
        merge = self.config.merge_lora if merge_lora is None else merge_lora
        self.learner.export(path, tokenizer=self.tokenizer, merge_lora=merge, dtype=DTYPES[self.config.export_dtype])

    # Before the first step

    def _checked_loader(self) -> Loader:
        if self.train_data is None:
            raise UsageError("fit() needs train_data.")
        loader = self._run.loader(self.train_data, whole=self.algorithm.reads_whole_batch, shuffle=self.config.shuffle)
        self.algorithm.check(self.train_data, "train_data")
        return loader

    def _check_evaluation(self) -> Record:
        """Refuse now what would fail after the last step. Returns the settings that tell held-out sets apart."""
        if self.eval_data is None:
            if ":eval_" in (self.config.keep_best or ""):
                raise UsageError(f"keep_best={self.config.keep_best!r} needs eval_data.")
            return {}
        if not hasattr(self.algorithm, "evaluate"):
            self.evaluate()  # which raises, and says why
        self.algorithm.check(self.eval_data, "eval_data")
        if isinstance(self.eval_data, Iterator):  # it can be read only once
            return {}
        loader = self._run.loader(self.eval_data)
        is_stored = self.config.output_dir and isinstance(self.eval_data, Sized)
        return {"eval_data_hash": loader.fingerprint()} if is_stored else {}

    def _total_steps(self, loader: Loader) -> int | None:
        total, epochs = self.config.max_steps, self.config.epoch_limit
        if epochs and loader.length:
            batches = epochs * math.ceil(loader.length / self.config.batch_size)
            by_epochs = batches * self.algorithm.steps_per_batch
            total = min(total or by_epochs, by_epochs)
        if total is None and needs_total(self.config):
            raise UsageError("This schedule needs the run's length, which a stream doesn't tell. Set max_steps.")
        return total

    def _learning_settings(self, loader: Loader) -> Record:
        """What a resumed run must have in common with the saved one."""
        settings = self.config.learning_settings()
        if self._has_own_optimizer:
            kept = ("betas", "eps", "weight_decay", "momentum")
            groups = zip(self.learner.optimizer.param_groups, self._group_rates, strict=True)
            settings["optimizer"] = [{key: g[key] for key in kept if key in g} | {"lr": rate} for g, rate in groups]
        settings |= {"train_data": loader.fingerprint(), "trainable_tensors": self._trainable_tensors}
        if loader.length is None:
            settings["train_corpus"] = loader.corpus_fingerprint()
        if identity := self.strategy.ranks.on_main(partial(model_identity, self.model)):
            settings["starting_model"] = identity
        return settings | self.algorithm.learning_settings()
