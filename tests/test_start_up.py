"""What a large job does before its first step: asking the Hub, probing the model, and refusing what can't fit."""

import os
import socket
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from helpers import assert_close, decoder, plain_logprobs, plain_loss, sgd, token_rows, tokenizer, weights
from huggingface_hub import constants
from ranks import run_ranks
from torch import nn

from lean_trainer import DDP, DP, FSDP2CP, Learner, SingleDevice, UsageError, load_model, load_tokenizer
from lean_trainer.kernels.cuda import CudaKernels
from lean_trainer.kernels.portable import Kernels
from lean_trainer.models import load_config
from lean_trainer.objectives.causal_lm import probe
from lean_trainer.rl import GRPOConfig, GRPOTrainer

REPO, OLD, NEW = "someone/model", "a" * 40, "b" * 40


def version(commit):
    return decoder(seed=int(commit == NEW), num_hidden_layers=1 + (commit == NEW))


def fill_cache(cache, **refs):
    """A Hub cache with two commits, which differ in their config, weights and tokenizer."""
    repo = cache / "models--someone--model"
    (repo / "refs").mkdir(parents=True)
    for ref, commit in refs.items():
        (repo / "refs" / ref).write_text(commit)
    for commit in (OLD, NEW):
        version(commit).save_pretrained(repo / "snapshots" / commit)
        words = tokenizer()
        words.chat_template = commit
        words.save_pretrained(repo / "snapshots" / commit)
        (missing := repo / ".no_exist" / commit).mkdir(parents=True)  # a download notes the files that a commit lacks
        (missing / "adapter_config.json").touch()


def assert_loads(commit, **options):
    assert load_config(REPO, **options).num_hidden_layers == version(commit).config.num_hidden_layers
    assert_close(weights(load_model(REPO, **options)), weights(version(commit)), 0)
    assert load_tokenizer(REPO, **options).chat_template == commit


def test_a_revision_pins_the_config_the_weights_and_the_tokenizer(tmp_path, monkeypatch):
    fill_cache(tmp_path, main=NEW, v1=OLD)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision, commit in [(None, NEW), ("v1", OLD), (OLD, OLD)]:
        assert_loads(commit, strategy=SingleDevice(), revision=revision)
    with pytest.raises(UsageError, match=f"Can't load the model '{REPO}'"):
        load_model(REPO, strategy=SingleDevice(), revision="v2")


def requests_made(caches):
    """Ranks 0 and 1 are one machine, and 2 and 3 another. No request leaves the process."""
    machine, requests = int(os.environ["RANK"]) // 2, []

    def unreachable(request, **_):
        requests.append(str(request.url))
        raise huggingface_hub.errors.OfflineModeIsEnabled("the test's Hub is down")

    huggingface_hub.get_session().send = unreachable
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = False, str(caches[machine])
    socket.gethostname = lambda: f"node{machine}"
    assert_loads(NEW, strategy=DDP(device="cpu"))
    return [url for url in requests if REPO in url]


def test_one_rank_of_each_machine_asks_the_hub_and_all_load_the_main_ranks_commit(tmp_path):
    fill_cache(tmp_path / "first", main=NEW)
    fill_cache(tmp_path / "second", main=OLD)  # from an earlier job
    requests = run_ranks(4, requests_made, [tmp_path / "first", tmp_path / "second"])
    assert [bool(urls) for urls in requests] == [True, False, True, False]
    assert not any("/main" in url for url in requests[2])


def blocks_probed(model):
    ran = set()
    for number, block in enumerate(model.model.layers):
        first = next(module for module in block.modules() if isinstance(module, nn.Linear))
        first.register_forward_hook(lambda *_, number=number: ran.add(number))
    support = probe.enable_packing(model)
    return sorted(ran), support.obstacle


def test_past_its_budget_the_probe_runs_one_block_of_each_kind(monkeypatch):
    assert blocks_probed(decoder("llama", num_hidden_layers=5)) == ([0, 1, 2, 3, 4], None)
    monkeypatch.setattr(probe, "PROBED_PARAMETERS", 1)
    assert blocks_probed(decoder("llama", num_hidden_layers=5)) == ([0], None)
    assert blocks_probed(decoder("gemma2", num_hidden_layers=5)) == ([0, 1], None)  # with a window, and without
    assert blocks_probed(decoder("qwen3_moe", num_hidden_layers=5, mlp_only_layers=[0, 1])) == ([0, 2], None)


class RunningSum(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(-2)


def test_the_short_probe_finds_one_deep_block_that_mixes_tokens(monkeypatch):
    monkeypatch.setattr(probe, "PROBED_PARAMETERS", 1)
    model = decoder("llama", num_hidden_layers=6)
    model.model.layers[3].mlp = RunningSum()
    assert blocks_probed(model) == ([0, 3], "it mixes tokens outside attention")


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "qwen3_moe", "rwkv", "mamba", "bert"])
def test_the_short_probe_agrees_with_the_whole_one_and_leaves_the_model_whole(kind, monkeypatch):
    model, plain = (decoder(kind, num_hidden_layers=4).eval() for _ in range(2))
    expected = probe.enable_packing(decoder(kind, num_hidden_layers=4))
    monkeypatch.setattr(probe, "PROBED_PARAMETERS", 1)
    learner, rows = Learner(model), token_rows(2)
    assert learner.objective.support == expected
    assert_close(learner.logprobs(rows), [plain_logprobs(plain, row).detach() for row in rows])


def test_a_model_too_large_for_the_local_sampler_is_refused_with_the_way_out(monkeypatch):
    def trainer(room, **options):
        monkeypatch.setattr(Kernels, "memory_left", lambda _: room)
        return GRPOTrainer(decoder(), GRPOConfig(), tokenizer=tokenizer(), rewards=lambda completions: [], **options)

    size = 4 * decoder().num_parameters()
    with pytest.raises(UsageError, match=r"needs a whole copy of the model.*--sampler-url.*`sampler`"):
        trainer(size - 1)
    own = trainer(size).sampler
    assert trainer(size - 1, sampler=own).sampler is own


def test_the_room_on_a_gpu_is_what_training_has_left(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 30)
    assert CudaKernels(torch.device("cuda", 0), torch.float32).memory_left() == 50


def first_call_fails():
    learner = Learner(decoder(), strategy=FSDP2CP(device="cpu"), optimizer=sgd)
    with pytest.raises(UsageError, match="outside the"):
        learner.forward_backward([{"input_ids": [5, 10_000]}])
    return learner.forward_backward(token_rows(2))["loss"]


def test_an_error_before_fsdp2s_first_pass_comes_through_as_it_is():
    assert run_ranks(1, first_call_fails) == [pytest.approx(plain_loss(decoder(), token_rows(2)).item())]


def test_compiling_is_refused_on_dps_threads():
    with pytest.raises(UsageError, match=r"isn't thread-safe\. Use DDP"):
        Learner(decoder(), strategy=DP(devices=["cpu", "cpu:0", "cpu:1"]), optimizer=sgd, compile=True)
