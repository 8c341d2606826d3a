"""`lean-train --show RUN [STEP]`: a step's best and worst episodes, from the run's completions.jsonl."""

from pathlib import Path
from typing import Any

from lean_trainer.errors import UsageError, printable
from lean_trainer.runtime.records import read_records


def show(run: str, step: str | None = None) -> str:
    path = Path(run, "completions.jsonl")
    if not path.is_file():
        raise UsageError(f"There is no {path}. Pass the output folder of a GRPO run.")
    if step is not None and not step.isdecimal():
        raise UsageError(f"The step must be a number, not {step!r}.")
    steps = sorted({record["step"] for record in read_records(path)})
    if not steps:
        raise UsageError(f"{path} holds no episode yet.")
    if (wanted := steps[-1] if step is None else int(step)) not in steps:
        raise UsageError(f"{path} has no episode of step {wanted}. It has steps from {steps[0]} to {steps[-1]}.")
    episodes, parts = [record for record in read_records(path) if record["step"] == wanted], []
    for split in dict.fromkeys(episode.get("split") for episode in episodes):
        own = [episode for episode in episodes if episode.get("split") == split]
        scored = sorted((each for each in own if each.get("reward") is not None), key=lambda each: each["reward"])
        chosen = {"best": scored[-1], "worst": scored[0]} if scored else {"unscored": own[0]}
        if lost := [episode for episode in own if episode.get("error")]:
            chosen["lost"] = lost[0]
        parts += [_describe(f"Step {wanted}, {split}, {title}", episode) for title, episode in chosen.items()]
    return printable("\n\n".join(parts))


def _describe(title: str, episode: dict[str, Any]) -> str:
    def number(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, int | float) else "none"

    facts = [f"reward {number(episode.get('reward'))}"]
    facts += [f"{name} {number(value)}" for name, value in episode.get("rewards", {}).items()]
    facts += [f"advantage {number(episode['advantage'])}"] if episode.get("advantage") is not None else []
    facts += ["cut off"] if episode.get("cut_off") else []
    prompt = episode.get("prompt") or []
    turns = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else prompt
    turns += episode.get("turns") or [{"role": "assistant", "content": episode.get("completion")}]
    lines = [f"{turn.get('role')}: {turn.get('content')}" for turn in turns]
    lines += [f"[{name}] {value}" for name, value in episode.get("columns", {}).items()]
    lines += [f"[error] {episode['error']}"] if episode.get("error") else []
    # Indented, so that nothing a model wrote can pass for another turn.
    return "\n  ".join([f"{title}: {', '.join(facts)}", *(line.replace("\n", "\n      ") for line in lines)])
