"""lean_trainer's entrants. They use its defaults."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.inputs import load_tokenizer, sequences
from benchmarks.job import DTYPES, Job, Row
from benchmarks.meter import GIB, Meter, Peak, process_status
from lean_trainer import DDP, FSDP2CP, TP, DeepSpeedZeRO, SingleDevice, Strategy, TrainConfig, Trainer, load_model
from lean_trainer.models import add_lora
from lean_trainer.rl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, LocalSampler, SamplingSettings


def make_strategy(job: Job, engine: str) -> Strategy:
    factories: dict[str, Callable[..., Strategy]] = {"single": SingleDevice, "ddp": DDP, "fsdp2": FSDP2CP, "tp": TP}
    factories |= {f"zero{stage}": partial(DeepSpeedZeRO, stage=stage) for stage in (2, 3)}
    return (factories | {"cp": partial(FSDP2CP, cp=job.ranks)})[engine](device=job.device)


def settings(job: Job) -> dict[str, Any]:
    return {"batch_size": len(job.batches[0]), "shuffle": False, "lr": job.lr, "precision": job.precision}


def train(
    job: Job, meter: Meter, *, engine: str = "single", rank: int = 0, quantize: str | None = None, **options: Any
) -> Trainer:
    strategy = make_strategy(job, engine)
    trainer = Trainer(
        add_lora(load_model(job.model, strategy=strategy, quantize=quantize), rank),
        TrainConfig(**settings(job), **options),
        train_data=job.rows,
        strategy=strategy,
        callbacks=[lambda _, record: meter.tick(record["loss"])],
    )
    meter.start()
    trainer.fit()
    return trainer


def lora_checkpoints(job: Job, meter: Meter, *, rank: int) -> None:
    """What the disk holds after each step's checkpoint, with a file that has several links counted once."""
    folder = Path(job.folder, "run")
    train(job, meter, rank=rank, output_dir=str(folder), save_every=1)
    seen: dict[int, int] = {}
    for name, checkpoint in zip(("first", "second"), sorted(folder.glob("checkpoints/step-*")), strict=True):
        before = sum(seen.values())
        seen |= {file.stat().st_ino: file.stat().st_size for file in checkpoint.iterdir()}
        meter.result[f"{name}_checkpoint_gib"] = (sum(seen.values()) - before) / GIB
    base = sum(file.stat().st_size for file in checkpoint.glob("frozen*"))
    meter.result["added_share"] = meter.result["second_checkpoint_gib"] * GIB / base


def life_cycle(job: Job, meter: Meter, *, engine: str) -> None:
    """Resident memory counts the mapped checkpoint, which ranks share. Anonymous memory is a rank's own."""
    anonymous = Peak(partial(process_status, "RssAnon"))
    train(job, meter, engine=engine).export(Path(job.folder, "export"))
    meter.result |= {"anonymous_gib": anonymous.stop() / GIB, "imports_gib": anonymous.start / GIB}


def dpo(job: Job, meter: Meter, **options: Any) -> None:
    def columns(row: Row) -> Row:
        sides = zip(("chosen", "rejected"), sequences(row), strict=True)
        return {f"{side}_{name}": ids for side, sequence in sides for name, ids in sequence.items()}

    strategy = make_strategy(job, "single")
    trainer = DPOTrainer(
        load_model(job.model, strategy=strategy),
        DPOConfig(**settings(job), **options),
        train_data=[columns(row) for row in job.rows],
        strategy=strategy,
        callbacks=[lambda _, record: meter.tick(record["loss"])],
    )
    meter.start()
    trainer.fit()


def grpo(job: Job, meter: Meter, **options: Any) -> None:
    def tick(_: Trainer, record: dict[str, Any]) -> None:
        meter.result["sampling_seconds"].append(record["sampling_seconds"])
        meter.tick()

    strategy = make_strategy(job, "single")
    trainer = GRPOTrainer(
        load_model(job.model, strategy=strategy),
        GRPOConfig(**settings(job), group_size=job.group, max_new_tokens=job.new_tokens, **options),
        tokenizer=load_tokenizer(job.model),
        rewards=meter.reward,
        train_data=[{"prompt": row["prompt"]} for row in job.rows],
        strategy=strategy,
        callbacks=[tick],
    )
    trainer.rollouts.chat_format.stop_ids = ()
    meter.start()
    trainer.fit()


def sample(job: Job, meter: Meter, **options: Any) -> None:
    strategy = make_strategy(job, "single")
    model = load_model(job.model, strategy=strategy)
    sampler = LocalSampler(model, device=strategy.device, dtype=DTYPES[job.precision], **options)
    sampler.load_weights(model.named_parameters())
    del model
    sampling = SamplingSettings(group_size=job.group, max_new_tokens=job.new_tokens, stop_token_ids=tuple(job.stop_ids))
    meter.start()
    for step, batch in enumerate(job.batches):
        seeds = range(step * len(batch), (step + 1) * len(batch))  # so that no one draw of lengths decides the result
        groups = sampler.sample([row["ids"] for row in batch], sampling, seeds)
        meter.result["generated"].append(sum(len(each.token_ids) for group in groups for each in group))
        meter.tick()
