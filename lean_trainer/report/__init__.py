"""Sends each step's record to the screen, metrics.jsonl, curves.png and the trackers, from the main rank alone."""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lean_trainer.checkpoint.files import replacing, writing
from lean_trainer.checkpoint.run import COMPLETIONS, CURVES, METRICS, RunFolder
from lean_trainer.errors import masked, printable
from lean_trainer.report.trackers import Log, open_tracker, require_trackers
from lean_trainer.runtime.records import read_records
from lean_trainer.strategies import Strategy

NOT_ON_SCREEN = ("eval_reward/", "eval_rewards_not_finite", "eval_cut_off_share")
SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_PLOTS = 120.0
MOST_COLUMNS = 4
PANELS = {
    "Reward": ("reward", "eval_reward"),
    "Loss": ("loss", "eval_loss"),
    "Entropy": ("entropy",),
    "KL to the reference": ("kl",),
    "Completion length": ("completion_length", "eval_completion_length"),
    "Gradient norm": ("grad_norm",),
    "Tokens per second": ("tokens_per_second",),
}


class Reporter:
    def __init__(self, strategy: Strategy, folder: RunFolder | None, trackers: Sequence[str]) -> None:
        if trackers:
            require_trackers(trackers, folder)
        self.strategy, self.tracker_names = strategy, trackers
        self.folder = folder if strategy.is_main else None
        self.trackers: list[Log] = []
        self.is_running = False
        self._evaluation_folder: Path | None = None

    def say(self, text: str) -> None:
        if self.strategy.is_main:
            tqdm.write(printable(masked(text)), file=sys.stderr)

    def peak_memory(self) -> dict[str, float]:
        if self.strategy.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.strategy.device)
        else:
            import resource  # which Windows lacks

            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"peak_memory_gib": round(peak / 2**30, 3)}

    @contextmanager
    def running(self, step: int, total: int | None, last_record: Mapping[str, Any]) -> Iterator[None]:
        """Report a run from `step` on. All ranks enter together, so that all raise if the main rank can't start."""
        with ExitStack() as stack:
            self.strategy.ranks.on_main(lambda: self._start(stack, step, total, last_record))
            yield
        if self.folder:
            draw_curves(self.folder.path)

    def _start(self, stack: ExitStack, step: int, total: int | None, last_record: Mapping[str, Any]) -> None:
        if folder := self.folder:
            _drop_after(folder.path / METRICS, step, last_record)
            if COMPLETIONS in folder.notes.claimed:
                _drop_after(folder.path / COMPLETIONS, step)
            trackers = (open_tracker(name, folder, resumes=step > 0) for name in self.tracker_names)
            self.trackers = list(map(stack.enter_context, trackers))
        self.first_step, self.step, self.total = step, step, total
        self.started = self.last_plot = time.monotonic()
        self.last_line = self.started - SECONDS_BETWEEN_LINES
        self.bar = None
        if sys.stderr.isatty():
            self.bar = stack.enter_context(tqdm(total=total, initial=step, unit="step", dynamic_ncols=True))
        self.is_running = True
        stack.callback(setattr, self, "is_running", False)

    @contextmanager
    def keeping_completions(self, folder: Path | None) -> Iterator[None]:
        """For an evaluation that is no part of a run."""
        self._evaluation_folder = folder if self.strategy.is_main else None
        try:
            yield
        finally:
            self._evaluation_folder = None

    def log_completions(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if self._evaluation_folder:
            _append(self._evaluation_folder / COMPLETIONS, lines)
        elif self.folder and self.is_running:
            self.folder.claim(COMPLETIONS)
            _append(self.folder.path / COMPLETIONS, lines)

    def log(self, record: Mapping[str, Any]) -> None:
        """Record a new step, or an evaluation of the step that the run is already at."""
        if not self.strategy.is_main:
            return
        step, now = record["step"], time.monotonic()
        if self.folder:
            _append(self.folder.path / METRICS, [record])
        for log in self.trackers:
            log({name: value for name, value in record.items() if name != "step" and value is not None}, step)
        if step > self.step:
            self._show_progress(record, now)
        elif step == self.first_step:  # an evaluation before the first step says nothing about the time that steps take
            self.started = now
        self.show_evaluation(record)
        if self.folder and now - self.last_plot >= SECONDS_BETWEEN_PLOTS:
            self.last_plot = now
            draw_curves(self.folder.path)

    def show_evaluation(self, record: Mapping[str, Any]) -> None:
        headlines = [name for name in record if name.startswith("eval_") and not name.startswith(NOT_ON_SCREEN)]
        if results := [f"{name} {record[name]:.4g}" for name in headlines if record[name] is not None]:
            self.say(f"step {record['step']}  " + "  ".join(results))

    def _show_progress(self, record: Mapping[str, Any], now: float) -> None:
        self.step = step = record["step"]
        shown = {name: f"{record[name]:.4g}" for name in ("loss", "reward") if record.get(name) is not None}
        if record.get("tokens_per_second"):
            shown["tokens/s"] = f"{record['tokens_per_second']:,.0f}"
        if self.bar is not None:
            self.bar.set_postfix(shown, refresh=False)
            self.bar.update()
        elif now - self.last_line >= SECONDS_BETWEEN_LINES or step == self.total:
            self.last_line = now
            if self.total:
                seconds_per_step = (now - self.started) / (step - self.first_step)
                shown["left"] = tqdm.format_interval(seconds_per_step * (self.total - step))
            self.say(f"step {step}/{self.total or '?'}  " + "  ".join(f"{name} {text}" for name, text in shown.items()))


def _append(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line, default=str) + "\n" for line in lines)


def _drop_after(path: Path, step: int, last_record: Mapping[str, Any] | None = None) -> None:
    """Remove damaged lines, and those of the steps that a resumed run will take again. A new run keeps none.

    `last_record` is the checkpoint's own record of `step`. It is added if the log lacks that step, and an evaluation
    that it lacks is removed, since that will be done again.
    """
    if not (path.exists() or (step and last_record)):
        return
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        has_step = False
        for record in read_records(path) if step else ():
            is_late = record["step"] == step and last_record and not record.keys() <= last_record.keys()
            if record["step"] <= step and not is_late:
                file.write(json.dumps(record) + "\n")
                has_step |= record["step"] == step
        if step and last_record and not has_step:
            file.write(json.dumps(last_record, default=str) + "\n")


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would change the caller's backend and figures

    records = list(read_records(folder / METRICS))
    panels = {title: keys for title, keys in PANELS.items() if any(r.get(keys[0]) is not None for r in records)}
    if not panels:
        return
    rows = math.ceil(len(panels) / MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(figsize=(4 * columns, 3.2 * rows), layout="constrained")
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for key in keys:
            if points := [(record["step"], record[key]) for record in records if record.get(key) is not None]:
                held_out = key.startswith("eval_")
                marker = "o" if held_out or len(points) == 1 else ""
                steps, values = zip(*points, strict=True)
                axes.plot(steps, values, marker=marker, lw=1.2, label="held out" if held_out else "training")
        axes.set(title=title, xlabel="step")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    with replacing(folder / CURVES) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
