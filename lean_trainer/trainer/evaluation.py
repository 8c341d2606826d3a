"""`eval_only`: scoring a model by itself. Each evaluation gets a new folder, so a run beside it is left alone."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lean_trainer.checkpoint.files import replacing, writing
from lean_trainer.checkpoint.run import BEST, FINAL
from lean_trainer.checkpoint.settings import as_stored
from lean_trainer.errors import masked, printable
from lean_trainer.models.structure import without_peft
from lean_trainer.report import Reporter
from lean_trainer.trainer.algorithm import Record, Run

__all__ = ["standard_error"]

EVALUATIONS, RESULTS = "evaluations", "results.json"


def standard_error(sums: Sequence[float], counts: Sequence[float] | None = None) -> float:
    """Of `sum(sums) / sum(counts)`, given one sum for each row. NaN for a single row.

    A row's tokens or samples aren't independent of each other, so it is the rows that count as the draws.
    """
    rows = [(total, count) for total, count in zip(sums, counts or [1] * len(sums), strict=True) if count]
    if len(rows) < 2:
        return math.nan
    weight = sum(count for _, count in rows)
    mean = sum(total for total, _ in rows) / weight
    return math.hypot(*(total - mean * count for total, count in rows)) * (len(rows) / (len(rows) - 1)) ** 0.5 / weight


def evaluate_alone(run: Run, reporter: Reporter, evaluate: Callable[[], Record], settings: Record) -> Record:
    """Print what `evaluate` returns, and keep it with the completions and the `settings` that it depends on."""
    config, ranks, model = run.config, run.strategy.ranks, _origin(run.learner.model)
    run.say(f"Evaluating {model or 'the model as it was built'}.")
    if unused := [name for name in config.unused_by_evaluation if config.is_set(name)]:
        run.say(f"Nothing is trained, so these settings go unused: {', '.join(unused)}.")
    folder = None
    if config.output_dir:
        final = Path(config.output_dir, FINAL)
        exports = final.resolve(), final.with_name(BEST).resolve()
        if final.is_dir() and not (model and Path(model).resolve() in exports):
            run.say(f"That is not what the run in {config.output_dir} trained. To score that, pass --model {final}.")
        folder = ranks.on_main(lambda: _new_folder(final.with_name(EVALUATIONS)))
    with reporter.keeping_completions(folder):
        results = evaluate()

    def report() -> None:
        print(printable(masked("\n".join(_lines(results)))))
        if folder:
            finite = {name: None if value != value else value for name, value in results.items()}  # JSON has no NaN
            contents = {"model": model, "results": finite, "settings": as_stored(settings)}
            with replacing(folder / RESULTS) as temporary:
                temporary.write_text(json.dumps(contents, indent=1, default=str), encoding="utf-8")
            print(printable(f"The evaluation is in {folder}."))

    ranks.on_main(report)
    return results


def _origin(model: Any) -> str:
    plain = without_peft(model)
    return str(getattr(plain, "adapter_folder", None) or getattr(plain, "name_or_path", ""))


def _new_folder(parent: Path) -> Path:
    """The next number. Making the folder claims it, even against an evaluation that starts at the same moment."""
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        last = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0)
        for number in itertools.count(last + 1):
            with suppress(FileExistsError):
                (parent / str(number)).mkdir()
                break
    return parent / str(number)


def _lines(results: Record) -> list[str]:
    lines, width = [], max(map(len, results), default=0) + 1
    for name, value in results.items():
        if value is not None and not name.endswith("_stderr"):
            error = results.get(f"{name}_stderr", math.nan)
            lines.append(
                f"{name:<{width}}{value:.4g}" + ("" if math.isnan(error) else f" ± {error:.2g} (standard error)")
            )
    return lines
