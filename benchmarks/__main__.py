"""Runs this trainer and its peers in turns, each in a fresh process, and compares them.

Results are merged into the output folder: an entrant that runs again replaces its own figures only.
"""

import json
import os
import platform
import re
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.plan import WORKLOADS, Plan, make_plan

MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "qwen2.5-1.5b-shape"}
PACKAGES = ("torch", "transformers", "trl", "deepspeed", "liger_kernel")


def parse() -> tuple[Namespace, Plan]:
    listing = "\n".join(
        f"  {name}: {' '.join(f'[{e.name}]' if e.extra else e.name for e in workload.entrants)}"
        for name, workload in WORKLOADS.items()
    )
    parser = ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"workloads and entrants ([these] run only when named):\n{listing}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    add, threads = parser.add_argument, int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
    add("--quick", action="store_true", help="offline, with tiny models and some entrants; judges no times")
    add("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="default: those sized for the device")
    add("--entrants", nargs="+", metavar="NAME")
    add("--steps", type=int, help="timed steps, after the warm-up")
    add("--rounds", type=int, default=1, help="fresh processes for each entrant")
    add("--data", type=Path, help="JSONL with `question` and `answer`; default: generated rows of GSM8K's lengths")
    add("--model", help=f"for sft, grpo, sampling and gpu-*; default: {MODELS['cpu']}, on a GPU {MODELS['cuda']}")
    add("--device", choices=MODELS, default="cpu")
    add("--precision", choices=("bf16", "fp32"), default="bf16", help="fp32 is for a CPU with no bf16 instructions")
    add("--threads", type=int, default=threads, help="shared out among an entrant's ranks")
    add("--timeout", type=int, default=1800, help="seconds for each process")
    add("--budget", type=int, help="seconds for the whole run; what has finished by then is kept")
    add("--output", type=Path, help="default: runs/benchmarks/<device, or quick>")
    add("--report", action="store_true", help="run nothing, and write the table and the chart again")
    args = parser.parse_args()
    args.model = args.model or ("tiny" if args.quick else MODELS[args.device])
    args.output = args.output or Path("runs/benchmarks", "quick" if args.quick else args.device)
    counts = (args.steps, args.rounds, args.threads, args.timeout, args.budget)
    if any(count is not None and count < 1 for count in counts):
        parser.error("--steps, --rounds, --threads, --timeout and --budget must be at least 1.")
    if args.data and not args.data.is_file():
        parser.error(f"{args.data} is no file.")
    try:
        return args, make_plan(args)
    except ValueError as error:
        parser.error(str(error))


def describe(args: Namespace) -> dict[str, Any]:
    """What results must have in common to be compared."""
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda found no GPU.")
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = torch.cuda.get_device_name() if args.device == "cuda" else cpu[1] if cpu else platform.machine()
    setup = {"machine": machine, "data": args.data.name if args.data else "generated"}
    setup |= {key: getattr(args, key) for key in ("model", "device", "precision", "threads", "quick")}
    return setup | {name: version(name) for name in PACKAGES if find_spec(name)}


def measure(args: Namespace, plan: Plan, path: Path, deadline: float) -> list[str]:
    """Run the plan, saving after every process. Returns our failures, and whatever there was no time for."""
    import torch

    from benchmarks.meter import matrix_product_rate
    from benchmarks.runner import Runner

    setup, failures, rate = describe(args), [], 0.0
    results = json.loads(path.read_text()) if path.exists() else {"setup": setup, "runs": {}}
    results["setup"] = setup | results["setup"]  # a peer may have been installed since
    if changed := [key for key, value in setup.items() if results["setup"][key] != value]:
        if not (args.quick and results["setup"]["quick"]):
            sys.exit(f"{path} was measured with another {', '.join(changed)}. Pass another --output.")
        results = {"setup": setup, "runs": {}}
    (args.output / "logs").mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(args, Path(scratch), deadline)
        turns = [(name, turn, e) for name, entrants in plan.items() for turn in range(args.rounds) for e in entrants]
        for name, turn, entrant in turns:
            if time.monotonic() >= deadline:  # its earlier figures, if it has any, stay
                failures.append(f"{name}: {entrant.name} didn't start within the budget of {args.budget} s")
                continue
            if not (args.quick and rate):  # a quick run judges no times
                rate = matrix_product_rate(args.device, args.precision, 0 if args.quick else 0.5)
            run = runner.run(name, entrant) | {"matrix_rate": rate}
            runs = results["runs"].setdefault(name, {})
            runs[entrant.name] = [*runs.get(entrant.name, [])[:turn], run]
            path.with_suffix(".partial").write_text(json.dumps(results))
            path.with_suffix(".partial").replace(path)
            last = " ".join(f"{seconds:.3g}" for seconds in run.get("seconds", [])[-5:])
            print(
                f"{name} {entrant.name}: {run['status']} in {run.get('process_seconds', 0):.0f} s [{last}]", flush=True
            )
            if not run["status"].startswith(("ok", "skipped")) and (entrant.ours or args.quick):
                failures.append(f"{name}: {entrant.name} {run['status']}")
    return failures


def main() -> int:
    args, plan = parse()
    deadline = time.monotonic() + (args.budget or float("inf"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running entrant is ended too
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.model in ("tiny", MODELS["cuda"]):
        os.environ["HF_HUB_OFFLINE"] = "1"
    from benchmarks import judging, report  # after the arguments, so that --help is quick

    path = args.output / "results.json"
    failures = [] if args.report else measure(args, plan, path, deadline)
    if not path.exists():
        sys.exit(f"There are no results in {args.output}.")
    results = json.loads(path.read_text())
    (args.output / "results.md").write_text(page := report.markdown(results), encoding="utf-8")
    report.chart(results, args.output / "chart.png")
    print(f"\n{page}\nWrote results.json, results.md and chart.png in {args.output}.")
    for problem in (problems := failures + judging.disagreements(results)):
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
