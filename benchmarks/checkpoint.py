"""How long a save stalls training, beside HF Trainer's, and the time and memory of a whole save and load. Linux only.

    python -m benchmarks.checkpoint [--millions 12 120] [--quick]

Each line comes from fresh processes that train a Llama of that size with AdamW, in fp32, on the CPU, and save after
every step.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

MIB = 2**20
VOCABULARY, WIDTH = 4096, 512
ROWS = [{"input_ids": list(range(8)), "labels": list(range(8))}] * 2
SAVES = 4
Spans = dict[str, list[tuple[float, float]]]  # the start and end of each repetition of a phase


def timed(work: Callable[[], object]) -> tuple[float, float]:
    time.sleep(0.1)  # for the memory samples on either side
    start = time.monotonic()
    work()
    end = time.monotonic()
    time.sleep(0.1)
    return start, end


def ours(model_folder: Path, output: Path, ranks: int) -> Spans:
    from lean_trainer import FSDP2CP, SingleDevice, TrainConfig, Trainer, load_model

    strategy = FSDP2CP(device="cpu") if ranks > 1 else SingleDevice(device="cpu")
    model = load_model(str(model_folder), strategy=strategy)
    # One step more than the timed saves, because a run's last save is synchronous.
    config = TrainConfig(output_dir=str(output / "run"), batch_size=2, max_steps=SAVES + 1, save_every=1, keep_last=1)
    trainer = Trainer(model, config, train_data=ROWS, strategy=strategy)
    assert trainer.folder is not None
    stalls, save, wait = [], trainer.folder.save, trainer.folder.writer.wait

    def timed_save(*args: Any, **kwargs: Any) -> None:
        wait()  # in a real run, the last save ended many steps ago
        strategy.ranks.agree()
        stalls.append(timed(lambda: save(*args, **kwargs)))

    with mock.patch.object(trainer.folder, "save", timed_save):
        trainer.fit()
    learner, checkpoint = trainer.learner, output / f"checkpoint-{SAVES}"
    spans = {"stalls": stalls[:SAVES], "save": [timed(lambda: learner.save(checkpoint))]}
    learner.optimizer.state.clear()  # as in a run that has just started
    strategy.ranks.agree()
    return spans | {"load": [timed(lambda: learner.load(checkpoint))]}


def hf_trainer(model_folder: Path, output: Path, ranks: int) -> Spans:
    import torch
    import transformers
    from transformers.distributed import DistributedConfig

    stalls = []

    class Timed(transformers.Trainer):
        def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
            save = super()._save_checkpoint
            # Not `save_total_limit`, which would count the deleting as part of the stall.
            shutil.rmtree(output / f"checkpoint-{self.state.global_step - 1}", ignore_errors=True)
            self.accelerator.wait_for_everyone()
            stalls.append(timed(lambda: save(*args, **kwargs)))

    options = {"use_cpu": True, "max_steps": SAVES, "save_steps": 1, "per_device_train_batch_size": 1}
    options["save_only_model"] = ranks > 1  # it refuses to save the optimizer of a model that is loaded sharded
    arguments = transformers.TrainingArguments(str(output), optim="adamw_torch_fused", report_to="none", **options)
    # On a CPU, `fsdp=True` would run DDP.
    sharding = {"distributed_config": DistributedConfig(fsdp_size=ranks)} if ranks > 1 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, **sharding)
    Timed(model=model, args=arguments, train_dataset=ROWS).train()
    return {"stalls": stalls, "save": stalls[-1:]}


ENTRANTS = {"lean_trainer": ours, "HF Trainer": hf_trainer}


def make_model(millions: float, folder: Path) -> float:
    """Write a model of about that many parameters, and return how many it has."""
    import transformers

    width = WIDTH if millions >= 10 else 64
    layers = max(1, round((millions * 1e6 - VOCABULARY * width) / (13 * width**2)))
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, tie_word_embeddings=True, **shape)
    model = transformers.LlamaForCausalLM(config)
    with redirect_stdout(sys.stderr):  # it imports DeepSpeed, which prints
        model.save_pretrained(folder)
    return model.num_parameters() / 1e6


def run_ranks(entrant: str, model: Path, ranks: int, folder: Path) -> list[list[tuple[float, int]]]:
    """Each rank's resident memory over time, read from outside so that no lock in the rank can hide a peak."""
    # With this threshold malloc hands freed tensors back, so that resident memory is memory in use.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "65536"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    meeting |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-m", "benchmarks.checkpoint", "--as-rank", entrant, str(model), str(folder)]
    with (folder / "log").open("w") as log:
        places = [meeting | {"RANK": str(n), "LOCAL_RANK": str(n)} if ranks > 1 else {} for n in range(ranks)]
        processes = [
            subprocess.Popen(command, env=environment | place, cwd=Path(__file__).parents[1], stdout=log, stderr=log)
            for place in places
        ]
    samples: list[list[tuple[float, int]]] = [[] for _ in processes]
    try:
        while (statuses := {process.poll() for process in processes}) != {0}:
            if statuses - {0, None}:
                sys.exit(f"{entrant} failed on {ranks} rank(s):\n{(folder / 'log').read_text()}")
            for process, own in zip(processes, samples, strict=True):
                with suppress(OSError):
                    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                    own.append((time.monotonic(), pages * os.sysconf("SC_PAGE_SIZE")))
            time.sleep(0.002)
    finally:
        for process in processes:
            process.kill()
    return samples


def extra_memory(samples: list[tuple[float, int]], start: float, end: float) -> int:
    """The peak above what the rank holds anyway: the larger of its memory just before and just after."""
    before = [size for when, size in samples if when < start][-1]
    after = next(size for when, size in samples if when > end)
    return max([before, after, *(size for when, size in samples if start <= when <= end)]) - max(before, after)


def measure(entrant: str, model: Path, ranks: int, scratch: Path) -> tuple[float, list[str]]:
    """The median stall of the saves after the first, and the table's cells."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        samples = run_ranks(entrant, model, ranks, folder)
        spans = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        on_disk = sum(path.stat().st_size for path in folder.glob(f"output/checkpoint-{SAVES}/**/*") if path.is_file())
    first, *later = seconds(spans, "stalls")
    cells = [f"{on_disk / MIB:,.0f}", f"{first:.2f}", f"{median(later):.2f}"]
    for phase in ("save", "load"):
        if phase in spans[0]:
            memory = max(extra_memory(own, *rank[phase][0]) for own, rank in zip(samples, spans, strict=True))
            cells += [f"{seconds(spans, phase)[0]:.2f}", f"{memory / MIB:,.0f}"]
        else:
            cells += ["", ""]
    return median(later), cells


def seconds(spans: list[Spans], phase: str) -> list[float]:
    """The slowest rank's time, for each repetition."""
    return [max(end - start for start, end in each) for each in zip(*(rank[phase] for rank in spans), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="+", default=[12, 120], help="the models' parameters")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to check that it runs; judges no times")
    parser.add_argument("--scratch", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--as-rank", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        entrant, model, folder = args.as_rank
        spans = ENTRANTS[entrant](Path(model), Path(folder, "output"), int(os.environ.get("WORLD_SIZE", 1)))
        Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(spans))
        return
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    titles = ["On disk, MiB", "First stall, s", "Later stalls, s", "Whole save, s", "Extra MiB", "Load, s", "Extra MiB"]
    print(f"| Parameters | Layout | Trainer | {' | '.join(titles)} |\n|--:|---|---|{'--:|' * len(titles)}")
    verdicts = []
    for millions in [0.3] if args.quick else args.millions:
        with tempfile.TemporaryDirectory(dir=args.scratch) as name:
            scratch = Path(name).resolve()
            size = f"{make_model(millions, scratch / 'model'):.3g}M"
            for ranks, layout in ((1, "1 process"), (2, "FSDP2, 2 ranks")):
                stall = {}
                for entrant in ENTRANTS:
                    title = entrant + ", weights only" * (entrant == "HF Trainer" and ranks > 1)
                    stall[entrant], cells = measure(entrant, scratch / "model", ranks, scratch)
                    print(f"| {' | '.join([size, layout, title, *cells])} |", flush=True)
                share = stall["lean_trainer"] / stall["HF Trainer"]
                # On several ranks HF Trainer writes only a third as much, so the target doesn't apply.
                target = "" if args.quick or ranks > 1 else f" Target: 1/3, {'met' if share <= 1 / 3 else 'missed'}."
                verdicts.append(f"{size}, {layout}: a save stalls for {share:.2f} of HF Trainer's time.{target}")
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
