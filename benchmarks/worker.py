"""One entrant's fresh process: `python -m benchmarks.worker job.json`."""

import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
import transformers

from benchmarks.job import Job
from benchmarks.meter import Meter


def run_rank(runner: Callable[..., None], job: Job, rank: int) -> None:
    if job.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
        dist.init_process_group("gloo", init_method=f"file://{job.folder}/store", rank=rank, world_size=job.ranks)
    meter = Meter(job)
    runner(job, meter, **job.options)
    Path(job.folder, f"{rank}.json").write_text(json.dumps(meter.finish()))
    if job.ranks > 1:
        dist.barrier()


def main() -> int:
    job = Job(**json.loads(Path(sys.argv[1]).read_text()))
    with suppress(OSError):  # if memory runs out, this is the process to end
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, function = job.runner.split(":")
    runner = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    if job.ranks == 1:
        run_rank(runner, job, 0)
        return 0
    # Ranks are forked after the imports and before any tensor work, so they pay for the imports once.
    transformers.LlamaForCausalLM  # noqa: B018
    if "zero" in job.options.get("engine", ""):
        importlib.import_module("deepspeed")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(runner, job, rank)) for rank in range(job.ranks)]
    for rank in ranks:
        rank.start()
    while True:
        codes = [rank.exitcode for rank in ranks]
        if any(codes) or None not in codes:
            break
        wait([rank.sentinel for rank, code in zip(ranks, codes, strict=True) if code is None])
    for rank in ranks:
        rank.kill()
    return 137 if -9 in codes else int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
