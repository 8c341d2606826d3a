"""Prepares an entrant's job, runs it in a fresh process, and collects what it measured."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from benchmarks import inputs
from benchmarks.job import Job
from benchmarks.plan import WORKLOADS
from benchmarks.workloads import Entrant

ROOT = Path(__file__).parent.parent
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_TOP_PAD_": str(2**28)}


class Runner:
    def __init__(self, args: Namespace, scratch: Path, deadline: float) -> None:
        self.args, self.scratch, self.problems = args, scratch, inputs.read_problems(args.data)
        self.deadline = deadline  # on the monotonic clock

    def run(self, name: str, entrant: Entrant) -> dict[str, Any]:
        """On a GPU a peer's micro-batch is a guess, and a wrong one must not put the peer out of the race."""
        record = self._attempt(name, entrant)
        while (
            self.args.device == "cuda" and record["status"] == "out of memory" and entrant.options.get("micro", 1) > 1
        ):
            entrant = replace(entrant, options=entrant.options | {"micro": entrant.options["micro"] // 2})
            print(f"{name} {entrant.name}: out of memory, so again with micro={entrant.options['micro']}", flush=True)
            record = self._attempt(name, entrant)
        return record

    def _attempt(self, name: str, entrant: Entrant) -> dict[str, Any]:
        args, workload, started = self.args, WORKLOADS[name], time.monotonic()
        record: dict[str, Any] = {"when": datetime.now(UTC).isoformat(timespec="seconds")}
        if entrant.liger and args.device != "cuda":
            return record | {"status": "skipped: Liger needs a GPU"}
        if missing := [package for package in entrant.packages if not find_spec(package)]:
            return record | {"status": f"skipped: no {missing[0]}"}
        named = {"main": args.model, "larger": LARGER_MODEL}.get(workload.model, workload.model)
        shape = "tiny" if args.quick and workload.model != "main" else named
        model, load, options = self._model(shape), entrant.load or workload.load, dict(entrant.options)
        warmup, steps = entrant.steps or workload.steps
        if args.quick:
            load = replace(load, length=load.length // 8, new_tokens=load.new_tokens // 16, shots=load.shots // 4)
            warmup, steps = min(warmup, 1), min(steps, 2)
        steps = args.steps or steps

        tokenizer = inputs.load_tokenizer(model)
        batches = inputs.make_batches(load, warmup + steps + workload.probe, self.problems, tokenizer)
        if entrant.grouped:
            micro = min(options["micro"], load.rows)
            first = [inputs.group_by_length([batch], micro)[0] for batch in batches[:warmup]]
            batches = first + inputs.group_by_length(batches[warmup:], micro)
        passes = 4 if load.pairs or "grpo" in entrant.runner or "episodes" in entrant.runner else 1 if load.group else 3
        config = transformers.AutoConfig.from_pretrained(model)
        work = [inputs.count_work(batch, load, config, passes=passes) for batch in batches[: warmup + steps]]
        record |= {"model": shape, "load": asdict(load), "options": options, "warmup": warmup}
        record |= {"tokens": [tokens for tokens, _ in work], "flops": [flops for _, flops in work]}

        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            job = Job(
                runner=entrant.runner,
                options=options,
                ranks=entrant.ranks,
                device=args.device,
                precision=args.precision,
                folder=folder,
                model=model,
                # High enough that a wrong update shows in the next loss, but not so high that rounding does.
                lr=1e-2 if args.quick else 3e-4 if shape in inputs.SHAPES and workload.device == "cpu" else 1e-5,
                batches=batches,
                group=load.group,
                new_tokens=load.new_tokens,
                stop_ids=inputs.stop_ids(load, config.vocab_size),
                probe=workload.probe,
            )
            record["status"] = self._launch(job, entrant, args.output / "logs" / f"{name}.{entrant.name}.log")
            if record["status"] == "ok":
                record |= combine([json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(job.ranks)])
        if load.stop_share and record["status"] == "ok":  # only now is it known how much work there was
            lengths = [round(count / (load.rows * load.group)) for count in record["generated"]]
            work = [inputs.count_work(batches[0], replace(load, new_tokens=n), config, passes=passes) for n in lengths]
            record |= {"tokens": record["generated"], "flops": [flops for _, flops in work]}
        return record | {"process_seconds": time.monotonic() - started}

    def _model(self, name: str) -> str:
        if name not in inputs.SHAPES:
            return str(Path(name).resolve()) if Path(name).is_dir() else name
        if not (folder := self.scratch / name).exists():
            inputs.write_model(name, folder, self.problems, self.args.device)
        return str(folder)

    def _launch(self, job: Job, entrant: Entrant, log: Path) -> str:
        (path := Path(job.folder, "job.json")).write_text(json.dumps(vars(job)))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
        environment |= {"OMP_NUM_THREADS": str(max(1, self.args.threads // job.ranks)), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"DS_ACCELERATOR": job.device, "TOKENIZERS_PARALLELISM": "false"}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "compiled")  # so that the first round compiles
        environment |= KEEP_MEMORY if entrant.malloc else {}
        # One GPU, or none: shown several, HF Trainer would use them all.
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if job.device == "cuda" else ""
        environment["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[0]
        command = [sys.executable, "-u", "-m", "benchmarks.worker", str(path)]
        torch.cuda.empty_cache()  # the entrant gets the memory in which this process built the model
        timeout = max(0.0, min(self.args.timeout, self.deadline - time.monotonic()))
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                return f"timed out after {timeout:.0f} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its ranks and compiler workers too
                process.wait()
        if not status:
            return "ok"
        text = log.read_text(errors="replace")
        if status in (-signal.SIGKILL, 137) or "out of memory" in text or "can't allocate memory" in text:
            return "out of memory"
        return f"crashed: see logs/{log.name}"


def combine(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """The first rank's times, the ranks' mean loss, and the most memory that any of them took."""
    losses = [fmean(step) for step in zip(*(rank["losses"] for rank in ranks), strict=True)]
    memory = {key: max(rank[key] for rank in ranks) for key in ranks[0] if key.endswith("_gib")}
    return ranks[0] | memory | {"losses": losses}
