"""Small runs that the tests of checkpoints stop, break and start again."""

import json
import os
import shutil
import signal
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from helpers import Regressor, decoder, regression_rows, token_rows
from layouts import LAYOUTS

from lean_trainer import TrainConfig, Trainer
from lean_trainer.checkpoint import files
from lean_trainer.errors import Interrupted

ROWS = token_rows(11)  # 3 steps an epoch


def regressor(folder, layout="single", *, model=None, rows=None, callbacks=(), eval_data=None, metrics=None, **options):
    config = TrainConfig(
        **{"output_dir": folder and str(folder), "batch_size": 4, "lr": 0.01, "max_steps": 4} | options
    )
    data = {"train_data": rows or regression_rows(10), "eval_data": eval_data, "metrics": metrics}
    return Trainer(model or Regressor(), config, strategy=LAYOUTS[layout][1](), callbacks=callbacks, **data)


def language_model(folder, layout="single", *, model=None, metrics=None, **options):
    settings = {"batch_size": 4, "max_steps": 8, "lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1}
    settings |= {"schedule": "cosine", "warmup": 3, "max_grad_norm": 0.5}
    config = TrainConfig(output_dir=str(folder), **settings | options)
    data = {"train_data": ROWS, "eval_data": token_rows(3, seed=1), "metrics": metrics}
    return Trainer(model or decoder("qwen2"), config, strategy=LAYOUTS[layout][1](), **data)


def without_curves():
    """Drawing them takes longer than these runs."""
    return mock.patch("lean_trainer.report.draw_curves", lambda folder: (folder / "curves.png").touch())


def fit(trainer, signal_at=None, rank=0):
    """The weights at the end, or None if the run stopped for the SIGTERM that one rank gets after step `signal_at`."""

    def send(_, record):
        if record["step"] == signal_at and int(os.environ.get("RANK", 0)) == rank:
            signal.raise_signal(signal.SIGTERM)

    trainer.callbacks.append(send)
    try:
        with without_curves():
            trainer.fit()
    except Interrupted:
        assert trainer.progress.step == signal_at
        return None
    return dict(trainer.learner.named_weights())


def metrics(folder):
    """metrics.jsonl, without what depends on the machine."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if "second" not in k and "memory" not in k} for line in lines]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def named(*steps):
    return [f"step-{step:06d}" for step in steps]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@contextmanager
def watching_writes(folder, after):
    """Call `after((function, path in the folder, repetition))` following each change to the disk, in its thread."""
    seen = Counter()

    def watched(write, name):
        def call(*arguments, **options):
            result = write(*arguments, **options)
            path = Path(arguments[1] if name == "save_file" else arguments[0])
            if name != "open" or {"w", "a"} & set(arguments[1] if arguments[1:] else options.get("mode", "r")):
                seen[key := (name, os.path.relpath(path, folder))] += 1
                after((*key, seen[key]))
            return result

        return call

    writers = [(files, "save_file"), (files, "sync"), (shutil, "rmtree")]
    writers += [(Path, name) for name in ("mkdir", "open", "rename", "replace")]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(files, "FILE_BYTES", 300))  # so that every rank writes
        for owner, name in writers:
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name), name)))
        yield
