"""The run's JSONL logs: reading them, cutting them back for a resumed run, and drawing curves.png."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lean_trainer.checkpoint.files import replacing

PANELS = {
    "Loss": ("loss", "eval_loss"),
    "Reward": ("reward", "eval_reward"),
    "Gradient norm": ("grad_norm",),
    "Tokens per second": ("tokens_per_second",),
}


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """A log's records. Lines that a kill cut short, or that a crash filled with other bytes, are left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line.decode("utf-8"))
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def drop_after(path: Path, step: int, last_record: Mapping[str, Any] | None = None) -> None:
    """Remove damaged lines, and those of the steps that a resumed run will take again. A new run keeps none.

    `last_record` is the checkpoint's own record of `step`. It is added if the log lacks that step, and an evaluation
    that it lacks is removed, since that will be done again.
    """
    if not (path.exists() or (step and last_record)):
        return
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        if not step:
            return
        has_step = False
        for record in read_records(path):
            is_late = record["step"] == step and last_record and not record.keys() <= last_record.keys()
            if record["step"] <= step and not is_late:
                file.write(json.dumps(record) + "\n")
                has_step |= record["step"] == step
        if last_record and not has_step:
            file.write(json.dumps(last_record, default=str) + "\n")


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would change the caller's backend and figures

    records = list(read_records(folder / "metrics.jsonl"))
    panels = {title: keys for title, keys in PANELS.items() if any(r.get(keys[0]) is not None for r in records)}
    if not panels:
        return
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key in keys:
            if points := [(record["step"], record[key]) for record in records if record.get(key) is not None]:
                held_out = key.startswith("eval_")
                marker = "o" if held_out or len(points) == 1 else ""
                axes.plot(
                    *zip(*points, strict=True), marker=marker, lw=1.2, label="held out" if held_out else "training"
                )
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    with replacing(folder / "curves.png") as temporary:
        figure.savefig(temporary, format="png", dpi=110)
