"""From results.json to checks, a Markdown page and a chart."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.workloads import GPU_TARGETS, WORKLOADS, Target

Run = dict[str, Any]
Results = dict[str, Any]  # "setup", and "runs": workload -> entrant -> one run for each round
LOSS_TOLERANCE = 0.01  # relative; bf16 has 8 bits
# Dense bf16 FLOP/s, by the makers' figures. The first name that the GPU's contains counts.
GPU_PEAKS = {"H100 PCIe": 756e12, "NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
MEMORY = {
    "peak_gib": "Peak GiB",
    "step_gib": "Step GiB",
    "anonymous_gib": "Anonymous GiB",
    "imports_gib": "of it imports",
}
MEASURES = {
    "speed": "speed",
    "peak_gib": "peak memory",
    "step_gib": "a step's memory per rank",
    "time_growth": "growth of time over growth of the job",
}
LEGEND = """Figures are medians over the steps after warm-up, with the lowest and highest in brackets. Speed is tokens
a second: real tokens in training, generated ones where there is sampling. The share is the matrix products that a step
can't avoid, over the best rate measured between the workload's processes. Memory is the largest rank's. Peak is
resident memory (on a GPU, allocated), and a step's is what it allocates above what is held between steps. All compute
in bf16, and train fp32 masters with no activation checkpointing, unless their settings say otherwise
(`recompute`)."""


def finished(results: Results, name: str) -> dict[str, list[Run]]:
    entrants = results["runs"].get(name, {}).items()
    return {entrant: good for entrant, runs in entrants if (good := [run for run in runs if run["status"] == "ok"])}


def timed(runs: list[Run], key: str) -> list[float]:
    return [value for run in runs for value in run[key][run["warmup"] : len(run["seconds"])]]


def per_second(runs: list[Run], key: str = "tokens") -> list[float]:
    return [work / seconds for work, seconds in zip(timed(runs, key), timed(runs, "seconds"), strict=True)]


def loss_gaps(results: Results, name: str) -> dict[str, float]:
    """Each entrant's largest relative distance from the first, over the steps in which both had the same rows."""
    good, workload = finished(results, name), WORKLOADS[name]
    entrants = [entrant for entrant in workload.entrants if entrant.name in good and workload.same_losses]
    gaps = {}
    for entrant in entrants[1:]:
        reference, distances = good[entrants[0].name][0]["losses"], []
        for run in good[entrant.name]:
            losses = run["losses"][: run["warmup"] if entrant.grouped or entrants[0].grouped else None]
            distances += [abs(loss / expected - 1) for loss, expected in zip(losses, reference, strict=False)]
        gaps[entrant.name] = max(distance if distance >= 0 else float("inf") for distance in distances)  # NaN fails
    return gaps


def disagreements(results: Results) -> list[str]:
    found = []
    for name in results["runs"]:
        gaps = loss_gaps(results, name).items()
        found += [f"{name}: {entrant}'s loss is off by {gap:.1%}" for entrant, gap in gaps if gap > LOSS_TOLERANCE]
        for entrant, runs in finished(results, name).items():
            if any(run["load"]["group"] and set(run["generated"]) != set(run["tokens"]) for run in runs):
                found.append(f"{name}: {entrant} didn't generate {runs[0]['tokens'][0]} tokens in each step")
    return found


def judge(target: Target, good: dict[str, list[Run]], *, quick: bool) -> dict[str, str]:
    peer = max((peer for peer in target.peers if peer in good), key=lambda peer: median(per_second(good[peer])))

    def ratio(measure: Any) -> float:
        return median(measure(good[target.entrant])) / median(measure(good[peer]))

    if target.measure == "speed":
        value = ratio(per_second)
    elif target.measure == "time_growth":  # attention makes a longer row more than proportionally more work
        job = max(ratio(lambda runs, key=key: timed(runs, key)) for key in ("tokens", "flops"))
        value = ratio(lambda runs: timed(runs, "seconds")) / job
    else:
        value = ratio(lambda runs: [run[target.measure] for run in runs])

    def verdict(bound: float | None) -> str:
        if bound is None:
            return ""
        sign, met = ("≥", value >= bound) if target.measure == "speed" else ("≤", value <= bound)
        return f"{sign} {bound:.2f}" + ("" if quick else ", met" if met else ", **missed**")

    cells = {"Entrant": target.entrant, "Against": peer, "Measure": MEASURES[target.measure], "Ratio": f"{value:.2f}"}
    return cells | {"Must reach": verdict(target.must), "Aim": verdict(target.aim)}


def spread(values: list[float], form: str = ".3g") -> str:
    return f"{median(values):{form}}" + (f" ({min(values):{form}} to {max(values):{form}})" if values[1:] else "")


def measurements(runs: list[Run], machine: str, rate: float) -> dict[str, str]:
    seconds, sampling, flops = timed(runs, "seconds"), timed(runs, "sampling_seconds"), per_second(runs, "flops")
    cells = {"Steps": f"{len(seconds)}" + ("" if runs[0]["warmup"] else ", no warm-up"), "s/step": spread(seconds)}
    updates = [whole - part for whole, part in zip(seconds, sampling, strict=False)]
    for title, values in (("Sampling s", sampling), ("Update s", updates)):
        cells[title] = f"{median(values):.3g}" if values else ""
    cells["Generated"] = f"{median(timed(runs, 'generated')):.0f}" if runs[0]["generated"] else ""
    cells["Tokens/s"] = spread(per_second(runs), ".1f")
    cells["First step s"] = f"{runs[0]['seconds'][0]:.3g}"  # later rounds find compiled code in the cache
    cells["Share"] = f"{median(flops) / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s"
    cells["MFU"] = next((f"{median(flops) / peak:.0%}" for gpu, peak in GPU_PEAKS.items() if gpu in machine), "")
    return cells | {title: f"{median(run[key] for run in runs):.3g}" for key, title in MEMORY.items() if key in runs[0]}


def table(rows: list[dict[str, str]]) -> str:
    columns = [name for name in {name: None for row in rows for name in row} if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def markdown(results: Results) -> str:
    setup, ratios, sections = results["setup"], [], []
    for name, workload in WORKLOADS.items():
        good, gaps, rows = finished(results, name), loss_gaps(results, name), []
        rate = max((run["matrix_rate"] for runs in good.values() for run in runs), default=0)
        for target in GPU_TARGETS.get(name, workload.targets) if setup["device"] == "cuda" else workload.targets:
            if target.entrant in good and good.keys() & target.peers:
                ratios.append({"Workload": name} | judge(target, good, quick=setup["quick"]))
        for entrant in workload.entrants:
            if runs := results["runs"].get(name, {}).get(entrant.name):
                row = {"Entrant": entrant.name}
                row |= measurements(good[entrant.name], setup["machine"], rate) if entrant.name in good else {}
                settings = [f"{key}={value}" for key, value in runs[0].get("options", {}).items() if value]
                settings += ["grouped by length"] * entrant.grouped + ["malloc keeps memory"] * entrant.malloc
                row["Loss gap"] = f"{gaps[entrant.name]:.2%}" if entrant.name in gaps else ""
                row["Failures"] = "; ".join(run["status"] for run in runs if run["status"] != "ok")
                rows.append(
                    row | {"Settings": ", ".join(filter(None, [*settings, entrant.note])), "Run": runs[0]["when"]}
                )
        if rows:
            first = next((runs[0] for runs in good.values()), {"model": "", "load": {}})
            load = ", ".join(f"{key}={value}" for key, value in first["load"].items() if value)
            sections += [f"## {workload.title} (`{name}`)", f"{first['model']}: {load}" if good else "", table(rows)]
    about = "; ".join(f"{key}: {value}" for key, value in setup.items())
    checks = "\n".join(f"- **{problem}**" for problem in disagreements(results))
    agreed = (
        f"Losses on the same rows agree within {LOSS_TOLERANCE:.0%}, and all samplers generated equally many tokens."
    )
    return "\n\n".join(filter(None, ["# Benchmarks", about, table(ratios), checks or agreed, LEGEND, *sections])) + "\n"


def chart(results: Results, path: Path) -> None:
    panels = {name: good for name in WORKLOADS if (good := finished(results, name))}
    if not panels:
        return
    columns = min(3, len(panels))
    lines = [list(panels)[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [1.1 + 0.26 * max(len(panels[name]) for name in line) for line in lines]
    figure = Figure(figsize=(4.8 * columns, sum(heights) + 0.4), layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)
    for place, (name, good) in enumerate(panels.items()):
        axes, key = figure.add_subplot(grid[place]), {"cp": "step_gib", "memory": "anonymous_gib"}.get(name)
        entrants = [entrant for entrant in WORKLOADS[name].entrants if entrant.name in good]
        values = [[run[key] for run in good[e.name]] if key else per_second(good[e.name]) for e in entrants]
        middles = [median(each) for each in values]
        errors = [[abs(edge(each) - median(each)) for each in values] for edge in (min, max)]
        colours = ["#1f6fb2" if entrant.ours else "#a9adb3" for entrant in entrants]
        bars = axes.barh([entrant.name for entrant in entrants], middles, 0.7, xerr=errors, color=colours)
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in middles], padding=4)
        axes.set(title=WORKLOADS[name].title, xlabel=f"{MEMORY[key]} per rank (less is better)" if key else "tokens/s")
        axes.set_xlim(0, 1.2 * max(map(max, values)) or 1)
        axes.locator_params(axis="x", nbins=5)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    setup = results["setup"]
    figure.suptitle(f"{setup['machine']}, {setup['threads']} thread(s)" + ", quick mode" * setup["quick"], size=10)
    figure.savefig(path, dpi=110)
