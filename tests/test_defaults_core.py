"""Defaults of the learner, the strategies and the launcher."""

import ipaddress
import os
import time

import psutil
import pytest
import torch
import transformers
from forked import start_python
from helpers import assert_close, decoder, plain_loss, sgd, token_rows
from ranks import run_ranks

from lean_trainer import DDP, FSDP2CP, DeepSpeedZeRO, Learner, UsageError

DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}


def drift(learner):
    """The mean distance of the policy ratio from 1, before any update."""

    def loss(logprobs, tokens):
        ratio = (logprobs - tokens["old"]).exp()
        return -ratio, {"drift": (ratio - 1).abs()}

    rows = token_rows(6)
    rows = [row | {"old": old} for row, old in zip(rows, learner.logprobs(rows), strict=True)]
    return learner.forward_backward(rows, loss)["drift"]


def test_a_policy_ratio_is_one_and_cross_entropy_keeps_its_dropout():
    learner, rows = Learner(decoder("gpt2", **DROPOUT), optimizer=sgd), token_rows(6)
    assert drift(learner) < 1e-5
    exact = plain_loss(decoder("gpt2"), rows).item()
    assert abs(learner.forward_backward(rows)["loss"] - exact) > 1e-3
    assert drift(Learner(decoder("gpt2", **DROPOUT), optimizer=sgd, dropout=True)) > 1e-2
    without = Learner(decoder("gpt2", **DROPOUT), optimizer=sgd, dropout=False)
    assert_close(without.forward_backward(rows)["loss"], exact)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("dropout", [False, True])
def test_the_models_own_gradient_checkpointing_holds_with_dropout_off(dropout):
    model, calls = decoder(), []
    model.gradient_checkpointing_enable()
    learner = Learner(model, optimizer=sgd, dropout=dropout)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    learner.forward_backward(token_rows(1))
    assert len(calls) == 2


def test_a_steps_rate_keeps_the_ratio_between_groups():
    def optimizer(named):
        return torch.optim.SGD([{"params": named[:1], "lr": 0.1}, {"params": named[1:]}], lr=0.4)

    learner = Learner(decoder(), optimizer=optimizer)
    for rate in (0.0, 0.2):
        learner.forward_backward(token_rows(1))
        learner.step(lr=rate)
    assert [group["lr"] for group in learner.optimizer.param_groups] == [0.05, 0.2]


WAITING_RECIPE = '''"""Waits, once the ranks have met."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Config:
    pass


def main(config, strategy):
    strategy.gather([1])
    Path("met").touch()
    while not Path("go").exists():
        time.sleep(0.05)
'''


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--strategy=fsdp2 --cp=2 --nproc=2", "--strategy=ddp"])
def test_a_job_on_one_machine_listens_on_loopback_only(flags, tmp_path, monkeypatch):
    (tmp_path / "waiting.py").write_text(WAITING_RECIPE)
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    monkeypatch.chdir(tmp_path)
    command = ["-m", "lean_trainer.cli", "waiting.py", "--device=cpu", *flags.split()]
    job, deadline = start_python(command, stdout="screen", stderr="screen", env=environment), time.monotonic() + 300
    try:
        while not (tmp_path / "met").exists():
            assert job.is_alive() and time.monotonic() < deadline, (tmp_path / "screen").read_text()
            time.sleep(0.05)
        family = [launcher := psutil.Process(job.pid), *launcher.children(recursive=True)]
        sockets = [each for process in family for each in process.net_connections()]
        (tmp_path / "go").touch()
        job.join(120)
        assert job.exitcode == 0
    finally:
        job.kill()
    listening = [ipaddress.ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening
    assert [address for address in listening if not address.is_loopback] == []


def under_srun():
    os.environ.update(SLURM_STEP_NUM_TASKS="8", SLURM_PROCID="3")
    del os.environ["WORLD_SIZE"]
    with pytest.raises(UsageError, match="each would train alone"):
        DDP(device="cpu")
    os.environ["WORLD_SIZE"] = "1"
    return DDP(device="cpu").data_parallel_size


def test_copies_of_a_script_that_srun_started_do_not_train_alone():
    assert run_ranks(1, under_srun) == [1]


def with_the_models_own_parameters():
    model = decoder()
    with pytest.raises(UsageError, match="Build it from the factory's argument"):
        Learner(model, strategy=FSDP2CP(device="cpu"), optimizer=lambda _: sgd(model.parameters()))
    model = decoder()  # where they are the same tensors, it is right
    learner = Learner(model, strategy=DDP(device="cpu"), optimizer=lambda _: sgd(model.parameters()))
    learner.forward_backward(token_rows(1))
    return learner.step().applied


def test_an_optimizer_that_would_update_nothing_is_refused():
    assert run_ranks(1, with_the_models_own_parameters) == [True]


def with_layer_drop():
    shape = {"vocab_size": 131, "hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**shape, word_embed_proj_dim=16, layerdrop=1e-9))
    learner = Learner(model, strategy=FSDP2CP(device="cpu"), optimizer=sgd)
    with pytest.raises(UsageError, match="layerdrop to 0"):
        learner.forward_backward(token_rows(2))
    return learner.forward_backward(token_rows(2), lambda logprobs, _: -logprobs)["weight"]  # this skips no layer


def test_fsdp2_refuses_ranks_that_would_skip_different_layers():
    assert min(run_ranks(2, with_layer_drop)) > 0


def with_a_curriculum():
    with pytest.raises(UsageError, match=r"curriculum_learning\.enabled"):
        DeepSpeedZeRO(config={"curriculum_learning": {"enabled": True, "min_difficulty": 8}}, device="cpu")
    return DeepSpeedZeRO(config={"curriculum_learning": {"enabled": False, "min_difficulty": 8}}, device="cpu").is_main


@pytest.mark.slow
def test_a_deepspeed_section_that_would_change_what_is_learned_is_refused():
    assert run_ranks(1, with_a_curriculum) == [True]
