"""What the samplers do by default: nothing leaks, no one else's file is touched, and they sample from the policy."""

import base64
import gc
import logging
import os
import stat

import pytest
import torch
import transformers
from fake_vllm import FakeServer, free_port
from helpers import assert_close, decoder, plain_logprobs, randomize, tokenizer
from safetensors.torch import load_file

from lean_trainer import Learner, UsageError
from lean_trainer.rl import LocalSampler, SamplingSettings, VLLMSampler

PROMPT, PASSWORD = [5, 6, 7], "tr0ub4dor-3"


@pytest.fixture
def start(tmp_path):
    servers = []

    def start(model=None, **options):
        (model or decoder("llama")).save_pretrained(tmp_path / "served")
        servers.append(FakeServer(tmp_path / "served", **options).start())
        return servers[-1]

    yield start
    for each in servers:
        each.kill()


def synced(url, learner=None, **options):
    sampler = VLLMSampler(url, **{"retry_seconds": 0} | options)
    sampler.sync(learner or Learner(decoder("llama")))
    return sampler


def assert_samples_from(sampler, model, tolerance=1e-4):
    ((completion,),) = sampler.sample([PROMPT], SamplingSettings(max_new_tokens=6), [0])
    expected = plain_logprobs(model, {"input_ids": PROMPT + completion.token_ids})[len(PROMPT) - 1 :]
    assert_close(torch.tensor(completion.logprobs), expected, tolerance)


@pytest.mark.parametrize(("variable", "host"), [("HTTP_PROXY", "127.0.0.1"), ("all_proxy", "localhost")])
def test_a_server_on_loopback_is_never_proxied(variable, host, start, monkeypatch):
    server, proxy = start(), start()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, proxy.url)
    synced(f"http://{host}:{server.port}", api_key="a-key-of-mine")
    assert proxy.logins == set() and server.logins == {"Bearer a-key-of-mine"}


def test_a_password_in_the_url_reaches_the_server_and_no_error_or_log(start, caplog):
    caplog.set_level(logging.INFO)
    server = start()
    synced(url := server.url.replace("//", f"//me:{PASSWORD}@"))
    assert server.logins == {"Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
    server.faults["/v1/models"] = [401]
    shown = []
    for bad in (url, url.replace(str(server.port), str(free_port())), url.removeprefix("http://")):
        with pytest.raises(UsageError, match=r"127\.0\.0\.1") as caught:
            synced(bad)
        shown.append(str(caught.value))
    assert PASSWORD not in caplog.text + "".join(shown)


@pytest.mark.parametrize("password", ["first/second", "12#second", "first?second", "[first]second"])
def test_a_password_that_breaks_the_url_is_refused_and_not_shown(password):
    with pytest.raises(UsageError, match="must be like") as caught:
        VLLMSampler(f"http://me:{password}@127.0.0.1:8000")
    assert "first" not in str(caught.value) and "second" not in str(caught.value)


def test_the_advised_command_keeps_a_local_server_on_loopback(start):
    server = start(logprobs_mode="raw_logprobs")
    with pytest.raises(UsageError, match=f"vllm serve .* --host 127.0.0.1 --port {server.port}"):
        synced(server.url)


def test_a_sampler_removes_only_its_own_weights_from_a_shared_folder(start, tmp_path):
    folder = tmp_path / "shared"
    Learner(decoder("llama")).export(kept := folder / "lean-weights-best")
    first = synced(start().url, folder=folder)
    before = set(folder.iterdir())
    second = synced(start().url, folder=folder)
    assert kept in before and before < set(folder.iterdir())
    del first, second
    gc.collect()
    assert list(folder.iterdir()) == [kept]


def test_a_new_run_removes_what_a_killed_one_left_for_the_same_server(start, tmp_path):
    server, folder = start(), tmp_path / "weights"
    samplers = [synced(server.url, folder=folder) for _ in range(2)]
    assert len(list(folder.iterdir())) == 1
    assert_samples_from(samplers[1], decoder("llama"))


def test_the_weights_for_the_server_have_the_umasks_modes(start, tmp_path):
    server, before = start(), os.umask(0o022)
    try:
        sampler = synced(server.url, folder=tmp_path / "weights")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (tmp_path / "weights").rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}
    assert_samples_from(sampler, decoder("llama"))


def test_weights_that_were_changed_by_hand_reach_the_server(start):
    learner = Learner(model := decoder("llama"))
    sampler = synced(start().url, learner)
    model.lm_head.weight.data.mul_(2)
    sampler.sync(learner)
    assert_samples_from(sampler, model)


def routed_model():
    """Its router's biases differ by less than bf16 can tell, and by enough to decide which expert is picked."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": len(tokenizer())}
    shape |= {"n_routed_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("glm4_moe", **shape))
    mlp = randomize(model).model.layers[0].mlp
    mlp.gate.weight.data.zero_()
    mlp.gate.e_score_correction_bias.copy_(8 + torch.tensor([1, 2, 3, 8, 4, 5, 6, 7]) / 1024)
    mlp.experts.down_proj.data.mul_(10)
    return model


@pytest.mark.parametrize("call", ["sync", "load_weights"])
def test_the_built_in_sampler_in_bf16_picks_the_policys_experts(call):
    learner, sampler = Learner(model := routed_model()), LocalSampler(model, dtype=torch.bfloat16)
    getattr(sampler, call)(learner if call == "sync" else learner.named_weights(dtype=torch.bfloat16))
    assert_samples_from(sampler, routed_model(), 0.03)


def test_a_server_gets_a_routers_bias_in_fp32(start, tmp_path):
    learner = Learner(model := routed_model(), precision="bf16")
    sampler = synced(start(routed_model()).url, learner, folder=tmp_path / "weights")
    sent = load_file(next(tmp_path.glob("weights/*/*.safetensors")))
    assert sent["lm_head.weight"].dtype == torch.bfloat16
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    assert torch.equal(sent[bias], model.get_buffer(bias))
    assert_samples_from(sampler, routed_model(), 0.03)
