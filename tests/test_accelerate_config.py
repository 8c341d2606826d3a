"""--accelerate-config: each setting is honoured, warned about or refused."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from lean_trainer import TrainConfig, UsageError
from lean_trainer.cli.layout import Layout, with_accelerate_config

TRL = Path(find_spec("trl").origin).parent / "accelerate_configs"


@pytest.fixture
def read(tmp_path):
    def read(source, config=None, **flags):
        if isinstance(source, str):
            (tmp_path / "config.yaml").write_text(source, encoding="utf-8")
        path = tmp_path / "config.yaml" if isinstance(source, str) else source
        config, layout = with_accelerate_config(config or TrainConfig(), Layout(accelerate_config=str(path), **flags))
        layout.check()
        layout.accelerate_config = None
        return config, layout

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("single_gpu", Layout(strategy="single")),
        ("multi_gpu", Layout(strategy="ddp", nproc=8)),
        *((f"fsdp{version}", Layout(strategy="fsdp2", nproc=8)) for version in (1, 2)),
        *((f"zero{stage}", Layout(strategy="deepspeed", nproc=8, zero_stage=stage)) for stage in (1, 2, 3)),
    ],
)
def test_the_files_that_trl_ships(name, expected, read):
    assert read(TRL / f"{name}.yaml") == (TrainConfig(precision="bf16"), expected)


@pytest.mark.parametrize(
    ("name", "named"),
    [("multi_gpu", None), ("fsdp2", None), ("fsdp1", "fsdp_version: 1"), ("zero3", "zero3_save_16bit_model: true")],
)
def test_the_first_rank_names_the_keys_without_effect(name, named, read, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "8")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        read(TRL / f"{name}.yaml")
    assert [named in message for message in caplog.messages] == ([True] if named else [])


def test_a_flag_wins_and_that_is_said(read, caplog):
    text = "distributed_type: NO\nmixed_precision: no\nnum_processes: 8\nmixed_precison: fp16"
    assert read(text)[0].precision == "fp32"
    assert read(text, TrainConfig(precision="bf16"))[0].precision == "bf16"
    assert all(part in caplog.messages[-1] for part in ("--precision is bf16", "num_processes: 8", "mixed_precison"))
    assert read(TRL / "multi_gpu.yaml", nproc=2)[1].nproc == 2


def test_sections_set_flags(read):
    zero = "zero_stage: 3, offload_optimizer_device: cpu, offload_param_device: cpu, gradient_clipping: 0.0"
    assert read(f"\ufeffdistributed_type: DEEPSPEED\nuse_cpu: true\ndeepspeed_config: {{{zero}}}") == (
        TrainConfig(max_grad_norm=0.0),
        Layout(strategy="deepspeed", device="cpu", zero_stage=3, offload_optimizer=True, offload_param=True),
    )
    sizes = "parallelism_config_cp_size: 2, parallelism_config_tp_size: 1, parallelism_config_dp_replicate_size: 2"
    fsdp = f"fsdp_config: {{fsdp_activation_checkpointing: true}}\nparallelism_config: {{{sizes}}}"
    assert read(f"distributed_type: FSDP\nnum_processes: 4\n{fsdp}") == (
        TrainConfig(activation_checkpointing=True),
        Layout(strategy="fsdp2", nproc=4, cp=2, replicas=2),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no distributed_type"),
        ("- a list", "no distributed_type"),
        ("distributed_type: [", "Can't read"),
        ("distributed_type: XLA", "distributed_type is 'XLA'"),
        ("distributed_type: FSDP\nmixed_precision: fp8", "mixed_precision is 'fp8'"),
        ("distributed_type: FSDP\nnum_processes: many", "num_processes is 'many'"),
        ("distributed_type: FSDP\nnum_machines: 2", "several machines"),
        ("distributed_type: FSDP\ngpu_ids: 6,7", "CUDA_VISIBLE_DEVICES=6,7"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_offload_params: true}", "needs DeepSpeed"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {offload_param_device: nvme}", "is 'nvme'"),
    ],
)
def test_refusals(text, message, read):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_another_strategy_is_refused(read):
    with pytest.raises(UsageError, match="--strategy ddp contradicts"):
        read(TRL / "fsdp2.yaml", strategy="ddp")


def test_accelerate_launch_alone_is_warned_about(monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert with_accelerate_config(TrainConfig(), Layout()) == (TrainConfig(), Layout())
    assert "pass --accelerate-config" in caplog.text


@pytest.mark.parametrize(
    ("backend", "flag", "expected"),
    [("INDUCTOR", None, True), ("'NO'", None, False), ("INDUCTOR", False, False), ("'NO'", True, True)],
)
def test_a_compile_switch_wins_over_the_file(backend, flag, expected, read):
    text = f"distributed_type: 'NO'\ndynamo_config:\n  dynamo_backend: {backend}\n"
    assert read(text, TrainConfig(compile=flag))[0].compile is expected
