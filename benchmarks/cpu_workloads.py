"""The workloads that are sized for a CPU, and their targets."""

from typing import Any

from benchmarks.workloads import Entrant, Load, Target, Workload


def tuned(name: str, runner: str, *, extra: bool = True, quick: bool = False, **options: Any) -> Entrant:
    options |= {"no_mask": True} if runner == "hf_train" else {}
    return Entrant(name, f"peers:{runner}", options, malloc=True, grouped=True, extra=extra, quick=quick)


TUNED_SFT = [
    tuned("hf-tuned", "hf_train", extra=False, quick=True, micro=8),
    tuned("hf-compile", "hf_train", extra=False, micro=4, torch_compile=True),
    tuned("trl-tuned", "trl_sft", extra=False, micro=8),
    *(tuned(f"hf-micro{rows}", "hf_train", micro=rows) for rows in (1, 2, 4)),
    tuned("trl-micro4", "trl_sft", micro=4),
    tuned("hf-padding-free", "hf_train", micro=4, padding_free=True),  # SDPA gets a block-diagonal mask
    tuned("trl-padding-free", "trl_sft", micro=4, padding_free=True),
    tuned("hf-compile-micro8", "hf_train", micro=8, torch_compile=True),
]


def grpo(title: str, load: Load, must: float, aim: float, *, micro: int, steps: tuple[int, int]) -> Workload:
    def trl(name: str, *, extra: bool = True, note: str = "", **options: Any) -> Entrant:
        options, quick = {"micro": micro} | options, not (extra or load.shots)
        return Entrant(name, "peers:trl_grpo", options, malloc=True, extra=extra, quick=quick, steps=steps, note=note)

    # Eight rows of 8-shot prompts don't fit 20 GiB unless TRL recomputes, which makes it the slower of the two.
    recompute = bool(load.shots)
    peers = [
        Entrant("trl-default", "peers:trl_grpo", {"micro": 8, "recompute": recompute}, steps=steps),
        trl("trl-tuned", extra=False),
        trl("trl-static-cache", cache_implementation="static"),
        trl("trl-continuous", use_transformers_continuous_batching=True, dtype="bfloat16", note="no fp32 masters"),
    ]
    unequal = trl("trl-bf16-weights", dtype="bfloat16", note="no fp32 masters, so it is in no ratio")
    entrants = [
        Entrant("lean", "ours:grpo", quick=not load.shots),
        Entrant("lean-compile", "ours:grpo", {"compile": True}, extra=True),
    ]
    return Workload(
        title=title,
        model="main",
        load=load,
        steps=(1, 2),
        entrants=[*entrants, *peers, unequal],
        targets=[Target(entrant.name, tuple(peer.name for peer in peers), must, aim) for entrant in entrants],
        same_losses=False,
    )


TUNED_DPO = [
    tuned("trl-tuned", "trl_dpo", extra=False, quick=True, micro=2),
    *(tuned(f"trl-micro{pairs}", "trl_dpo", micro=pairs) for pairs in (1, 4)),
    tuned("trl-bf16-reference", "trl_dpo", micro=2, reference="bfloat16"),
]
GENERATE = [
    Entrant("generate", "peers:generate", quick=True, steps=(1, 1)),
    Entrant("generate-tuned", "peers:generate", malloc=True, steps=(1, 1)),
    Entrant("generate-static", "peers:generate", {"cache_implementation": "static"}, malloc=True, extra=True),
]


def lora(title: str, speed: float | None, **options: Any) -> Workload:
    options["rank"], quick = 16, "quantize" in options  # QLoRA runs all of LoRA's code too
    peers = [
        tuned("trl-tuned", "trl_sft", extra=False, quick=quick, micro=4, **options),
        *(tuned(f"trl-micro{rows}", "trl_sft", micro=rows, **options) for rows in (2, 8)),
    ]
    names = tuple(peer.name for peer in peers)
    return Workload(
        title=title,
        model="larger",
        load=Load(rows=8),
        steps=(1, 3),
        entrants=[Entrant("lean", "ours:train", options, quick=quick), *peers],
        targets=[Target("lean", names, speed), Target("lean", names, 1.0, measure="peak_gib")],
    )


ENGINES = ("ddp", "zero2", "zero3", "fsdp2")
GROWN = {
    "rows-x10": ("base", Load(rows=80, length=128)),
    "length-x10": ("base", Load(rows=8, length=1280)),
    "group-x10": ("group-base", Load(rows=2, length=64, group=40, new_tokens=32)),
}
CPU_WORKLOADS = {
    "sft": Workload(
        title="SFT",
        model="main",
        load=Load(rows=16),
        steps=(2, 4),  # Adam's state appears at the end of step 1, so step 2 is the first with its full memory
        entrants=[
            Entrant("lean", "ours:train", quick=True),
            Entrant("hf-default", "peers:hf_train"),
            Entrant("lean-compile", "ours:train", {"compile": True}),
            *TUNED_SFT,
        ],
        targets=[
            Target("lean", ("hf-default",), 1.4, 2.5),
            Target("lean-compile", ("hf-default",), 1.8, 2.5),
            Target("lean", ("hf-default",), 1 / 3, measure="peak_gib"),
            *(Target(name, tuple(peer.name for peer in TUNED_SFT), 1.25, 1.6) for name in ("lean", "lean-compile")),
        ],
    ),
    "lora": lora("LoRA of rank 16, on a bf16 base", 1.3),
    "qlora": lora("LoRA of rank 16, on a 4-bit base", None, quantize="nf4"),
    "lora-checkpoints": Workload(
        title="Two checkpoints of a LoRA run",
        model="larger",
        load=Load(rows=1, length=64),
        steps=(0, 2),
        entrants=[Entrant("lean", "ours:lora_checkpoints", {"rank": 16})],
        targets=[Target("lean", (), 0.1, measure="added_share")],
    ),
    "dpo": Workload(
        title="DPO",
        model="main",
        load=Load(rows=8, pairs=True),
        steps=(1, 3),
        entrants=[
            Entrant("lean", "ours:dpo", quick=True),
            Entrant("trl-default", "peers:trl_dpo", {"micro": 8, "recompute": True}, extra=True),
            *TUNED_DPO,
        ],
        targets=[Target("lean", tuple(peer.name for peer in TUNED_DPO), 1.5, 2.5)],
    ),
    "grpo": grpo("GRPO", Load(rows=4, group=8, new_tokens=128), 2.5, 4, micro=4, steps=(1, 1)),
    "grpo-8shot": grpo("GRPO, 8-shot", Load(rows=4, group=8, new_tokens=32, shots=8), 5, 8, micro=1, steps=(0, 1)),
    "episodes": Workload(
        title="GRPO on four-turn episodes",
        model="main",
        load=Load(rows=2, group=8, new_tokens=128),  # over all the turns
        steps=(1, 1),
        entrants=[
            Entrant("lean", "episodes:ours", {"turns": 4}),
            Entrant("trl-tuned", "episodes:trl", {"turns": 4, "micro": 2}, malloc=True),
            Entrant("trl-micro4", "episodes:trl", {"turns": 4, "micro": 4}, malloc=True, extra=True),
        ],
        targets=[Target("lean", ("trl-tuned", "trl-micro4"), 3, 6)],
        same_losses=False,
    ),
    "sampling": Workload(
        title="Sampling, bf16 weights",
        model="main",
        load=Load(rows=4, group=8, new_tokens=128),
        steps=(1, 2),
        entrants=[Entrant("lean", "ours:sample", malloc=True, quick=True), *GENERATE],
        targets=[Target("lean", tuple(peer.name for peer in GENERATE), 1.7, 3)],
        same_losses=False,
    ),
    "ragged-sampling": Workload(
        title="Sampling ragged lengths, 32 rows at a time",
        model="narrow",
        load=Load(rows=32, length=32, group=8, new_tokens=512, stop_share=0.02),
        steps=(1, 3),
        entrants=[
            Entrant("lean", "ours:sample", {"max_rows": 32}, malloc=True),
            Entrant("generate", "peers:generate", {"max_rows": 32}, malloc=True),
        ],
        targets=[Target("lean", ("generate",), None)],
        same_losses=False,
    ),
    "loop": Workload(
        title="The loop, on a 2-layer model",
        model="tiny",
        load=Load(rows=8, length=32),
        steps=(20, 600),
        entrants=[
            Entrant("lean", "ours:train"),
            Entrant("hf", "peers:hf_train", malloc=True),
            Entrant("bare", "peers:bare_loop", malloc=True),
        ],
        targets=[Target("lean", ("hf",), 1.3), Target("lean", ("bare",), 1 / 1.1, 1 / 1.03)],
    ),
    "engines": Workload(
        title="Equal-length rows on 2 ranks",
        model="medium",
        load=Load(rows=16, length=128),
        steps=(4, 8),
        entrants=[
            Entrant(f"{who}-{engine}", runner, {"engine": engine}, ranks=2, malloc=who == "hf", quick=engine == "ddp")
            for engine in ENGINES
            for who, runner in (("lean", "ours:train"), ("hf", "peers:hf_train"))
        ],
        targets=[Target(f"lean-{engine}", (f"hf-{engine}",), 1.0, 1.3) for engine in ENGINES],
    ),
    "cp": Workload(
        title="One long row, context parallel",
        model="small",
        load=Load(rows=1, length=8192),
        steps=(1, 1),
        probe=True,
        entrants=[Entrant(f"cp{n}", "ours:train", {"engine": "cp"}, ranks=n, quick=n == 2) for n in (1, 2, 4)],
        targets=[Target(name, ("cp1",), most, measure="step_gib") for name, most in (("cp2", 0.6), ("cp4", 0.35))],
    ),
    "scaling": Workload(
        title="Ten times the job",
        model="small",
        load=Load(rows=8, length=128),
        steps=(2, 5),
        probe=True,
        entrants=[
            Entrant("base", "ours:train"),
            Entrant("group-base", "ours:grpo", load=Load(rows=2, length=64, group=4, new_tokens=32)),
            *(Entrant(name, "ours:grpo" if to.group else "ours:train", load=to) for name, (_, to) in GROWN.items()),
        ],
        targets=[
            Target(name, (base,), most, measure=measure)
            for name, (base, _) in GROWN.items()
            for most, measure in ((1.1, "time_growth"), (10, "step_gib"))  # a tenth is left for noise in the times
        ],
        same_losses=False,
    ),
    "memory": Workload(
        title="Load, one step and export",
        model="100m",
        load=Load(rows=4, length=64),
        steps=(0, 1),
        entrants=[
            Entrant(f"{engine}-{n}", "ours:life_cycle", {"engine": engine}, ranks=n)
            for engine in ("ddp", "fsdp2", "tp", "zero3")
            for n in (1, 2, 4)
        ],
        targets=[],
    ),
}
