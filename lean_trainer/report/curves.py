"""curves.png, drawn from metrics.jsonl."""

import json
from pathlib import Path

PANELS = {
    "Loss": ("loss", "eval_loss"),
    "Reward": ("reward", "eval_reward"),
    "Gradient norm": ("grad_norm",),
    "Tokens per second": ("tokens_per_second",),
}


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, whose backend and figures are the caller's

    with (folder / "metrics.jsonl").open("a+", encoding="utf-8") as file:
        file.seek(0)
        records = [json.loads(line) for line in file]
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
    figure.savefig(folder / "curves.png", dpi=110)
