"""The vLLM client. The contract's tests run against a fake server, and under `make test-vllm` against a real one."""

import math
import shlex
import threading
import time
from statistics import fmean

import httpx2
import pytest
import torch
from command import run
from episodes import Guess, records_of, spread, trainer_for
from fake_vllm import MAX_LENGTH, FakeServer, RealServer, free_port
from helpers import assert_close, decoder, plain_logprobs, plain_train, sgd, token_rows, tokenizer, weights
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import Learner, SingleDevice, TrainingError, UsageError, load_model
from lean_trainer.models import add_lora
from lean_trainer.rl import SamplingSettings, VLLMSampler

KINDS = [FakeServer, pytest.param(RealServer, marks=pytest.mark.vllm)]
PROMPTS, SETTINGS = [[5, 6, 7], [9] * 20], SamplingSettings(group_size=3, max_new_tokens=6, temperature=0.7)
ROWS = token_rows(4)


def llama(seed=0, **options):
    """vLLM's CPU kernels need heads of 64."""
    return decoder("llama", seed, hidden_size=128, num_attention_heads=2, intermediate_size=128, **options)


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    started = request.param(saved(llama(), tmp_path_factory.mktemp("served") / "model")).start()
    try:
        yield started.wait()
    finally:
        started.kill()


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr("lean_trainer.sampling.vllm.server.FIRST_PAUSE", 0.002)
    monkeypatch.setattr("lean_trainer.sampling.vllm.server.LONGEST_PAUSE", 0.01)
    servers = []

    def start(model=None, kind=FakeServer, **options):
        servers.append(kind(saved(model or llama(), tmp_path / "model"), **options).start())
        return servers[-1].wait()

    yield start
    for each in servers:
        each.kill()


def synced(url, model=None, **options):
    learner, sampler = Learner(model or llama(), optimizer=sgd), VLLMSampler(url, **options)
    sampler.sync(learner)
    return learner, sampler


def largest_gap(model, groups):
    gaps = []
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for each in group:
            row = {"input_ids": prompt + each.token_ids, "labels": [-100] * len(prompt) + each.token_ids}
            gaps.append((plain_logprobs(model, row, 0.7) - torch.tensor(each.logprobs)).abs().max().item())
    return max(gaps)


def before_and_after_a_step(layout, url, folder):
    learner = Learner(llama(1), strategy=LAYOUTS[layout][1](), optimizer=sgd)
    sampler, results = VLLMSampler(url, folder=folder), []
    for _ in range(2):
        sampler.sync(learner)
        results.append(sampler.sample(PROMPTS, SETTINGS, [1, 2]))
        learner.strategy.ranks.agree()
        learner.forward_backward(learner.strategy.shard(ROWS))
        learner.step()
    assert len(list(folder.iterdir())) == 1
    learner.strategy.ranks.agree()
    return results


@pytest.mark.parametrize("layout", ["fsdp2", "zero3"])  # not marked slow, or that step would ask for a real server
def test_logprobs_equal_the_trainers_before_and_after_a_sync(server, layout, tmp_path):
    old, new = llama(1), llama(1)
    plain_train(new, [ROWS], sgd)
    for before, after in run_ranks(2, before_and_after_a_step, layout, server.url, tmp_path):
        assert largest_gap(old, before) < 1e-4 and largest_gap(new, after) < 1e-4 < 0.1 < largest_gap(old, after)


def test_seeds_stops_and_limits(server):
    _, sampler = synced(server.url + "/v1/")

    def sample(seeds=(1, 2), prompts=PROMPTS[:1] * 2, **settings):
        groups = sampler.sample(prompts, SamplingSettings(**{"group_size": 3, "max_new_tokens": 8} | settings), seeds)
        return [(tuple(each.token_ids), each.finished) for group in groups for each in group]

    whole = sample()
    assert len(set(whole)) == 6 and whole == sample()  # neighbouring seeds share no completion
    assert {(len(ids), finished) for ids, finished in whole} == {(8, False)}
    ids = next(ids for ids, _ in whole if len(set(ids[:4])) == 4 and min(ids) > 2)
    assert (ids[:4], True) in sample(stop_token_ids=(ids[3],))
    assert (ids[:4], True) in sample(stop_strings=(tokenizer().decode(ids[2:4]),))
    assert len(set(sample(temperature=0.0))) == 1
    with pytest.raises(UsageError, match="would cut them"):
        sample([1], [[5] * (MAX_LENGTH - 7)])


def test_a_reward_rises_over_a_run(server):
    def low_ids(completion_ids):
        return [fmean(token < 40 for token in ids) for ids in completion_ids]

    options = {"max_steps": 12, "optimizer": None, "lr": 1e-3, "batch_size": 2, "group_size": 8, "max_new_tokens": 3}
    records = records_of(trainer_for(llama(), rewards=low_ids, sampler=VLLMSampler(server.url), **options))
    rewards = [record["reward"] for record in records]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2 and max(r["sampler_gap"] for r in records) < 1e-4


def test_episodes_and_lag(server):
    options = {"environment": Guess, "max_turns": 3, "max_episode_tokens": 100, "max_steps": 2, "group_size": 2}
    records = records_of(trainer_for(llama(), sampler=VLLMSampler(server.url), max_lag=1, **options))
    assert records[0]["turns"] > 1 and records[0]["sampler_gap"] < 1e-4 < records[1]["sampler_gap"]


def test_a_server_that_doesnt_fit_is_refused_with_the_command(server):
    def refusal(model, **options):
        with pytest.raises(UsageError, match=r"VLLM_SERVER_DEV_MODE=1 .*vllm serve .*processed_logprobs") as caught:
            trainer_for(model, rewards=spread, sampler=VLLMSampler(server.url), **options).fit()
        return str(caught.value)

    assert "--max-model-len 212" in refusal(llama(), max_new_tokens=201)
    assert "num_hidden_layers is 2, not 3" in refusal(llama(num_hidden_layers=3))
    assert "--enable-lora --max-lora-rank 32" in refusal(add_lora(llama(), 20))


def test_a_server_that_is_killed_and_restarted_loses_nothing(server, caplog):
    def run(restart_at):
        def restart(_, record):
            if record["step"] == restart_at:
                server.kill()
                threading.Timer(0.5, server.start).start()

        trainer = trainer_for(
            llama(), rewards=spread, sampler=VLLMSampler(server.url), max_steps=3, callbacks=[restart]
        )
        assert max(record["sampler_gap"] for record in records_of(trainer)) < 1e-4
        return weights(trainer.model)

    assert_close(run(2), run(None))
    assert "Waiting up to 300 s" in caplog.text


def test_a_restart_that_no_request_saw_is_noticed(server):
    learner, sampler = synced(server.url, llama(1))
    server.kill()
    server.start().wait()
    sampler.sync(learner)  # skipped, since no step was applied
    assert largest_gap(llama(1), sampler.sample(PROMPTS, SETTINGS, [1, 2])) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_the_stale_tied_head_is_caught(kind, start):
    tied = llama(tie_word_embeddings=True)
    learner, sampler = synced(start(tied, kind).url, tied)
    learner.forward_backward(ROWS)
    learner.step()
    with pytest.raises(TrainingError, match=r"stale or partial weights.*tie_word_embeddings=false"):
        sampler.sync(learner)
    with pytest.raises(UsageError, match="sync"):
        sampler.sample(PROMPTS, SETTINGS, [1, 2])


@pytest.mark.parametrize("kind", KINDS)
def test_with_lora_only_the_adapter_goes(kind, start, tmp_path):
    server = start(kind=kind, lora=True)
    model = add_lora(load_model(server.model, strategy=SingleDevice()), 2)
    learner, sampler = synced(server.url, model, folder=tmp_path / "weights")
    learner.forward_backward(ROWS)
    learner.step()
    sampler.sync(learner)
    groups = sampler.sample(PROMPTS, SETTINGS, [1, 2])
    assert largest_gap(learner.model, groups) < 1e-4 < 0.01 < largest_gap(llama(), groups)
    assert [path.name for path in tmp_path.glob("weights/*/*.safetensors")] == ["adapter_model.safetensors"]
    assert len(httpx2.get(f"{server.url}/v1/models").json()["data"]) == 2  # the base, and the newest adapter


def test_a_sync_is_skipped_unless_the_weights_have_changed(start, tmp_path):
    server = start()
    learner, sampler = synced(server.url)
    learner.step()  # it has no gradients, so it isn't applied
    sampler.sync(learner)
    assert server.requests.count("/collective_rpc") == 1
    Learner(llama(1), optimizer=sgd).save(tmp_path / "other")
    learner.load(tmp_path / "other")
    sampler.sync(learner)
    assert largest_gap(llama(1), sampler.sample(PROMPTS, SETTINGS, [1, 2])) < 1e-4


def test_a_reload_that_answers_200_and_does_nothing_is_caught(start):
    server = start()
    server.collective_rpc = lambda _: (200, {"results": [None]})
    with pytest.raises(TrainingError, match="stale or partial"):
        synced(server.url, llama(1))


def changed(**values):
    return lambda answer: {"choices": [choice | values for choice in answer["choices"]]}


IN_AN_HOUR = {"Date": "Mon, 01 Jan 2001 00:00:00 GMT", "Retry-After": "Mon, 01 Jan 2001 01:00:00 GMT"}
LASTING_FAULTS = [
    ("/server_info", 404, "control routes are off"),
    ("/server_info", lambda _: {"vllm_config": {}}, "config is missing"),
    ("/v1/models", 401, "refused.*answered 401"),
    ("/collective_rpc", "html", "/collective_rpc gave a bad answer.*Back soon"),
    ("/reset_prefix_cache", lambda _: {"success": False}, "prefix cache"),
    ("/v1/completions", 400, "refused.*answered 400"),
    ("/v1/completions", 503, "unavailable for 0.02 s"),
    ("/v1/completions", (429, IN_AN_HOUR), r"429 \(Retry-After: 3600 s"),
    ("/v1/completions", "cut", "/v1/completions gave a bad answer.*JSONDecodeError"),
    ("/v1/completions", changed(finish_reason="abort"), "'abort'"),
    ("/v1/completions", changed(token_ids=None), "0 token ids"),
    ("/v1/completions", changed(token_ids=[10**6] * 6), "not one of the model's"),
    ("/v1/completions", changed(logprobs={"token_logprobs": [math.nan] * 6}), "not finite"),
    ("/v1/completions", changed(token_ids=[5], logprobs={"token_logprobs": [-1]}), "cut a reply"),
    ("/v1/completions", lambda answer: {"choices": answer["choices"][:1]}, "has 1 completions"),
]


def test_a_bad_answer_that_lasts_is_named(start):
    server, learner = start(), Learner(llama())
    sampler = VLLMSampler(server.url, retry_seconds=0.02)
    for route, fault, message in LASTING_FAULTS:
        server.faults = {route: [fault] * 999}
        with pytest.raises((TrainingError, UsageError), match=message):
            sampler.sync(learner)
    server.faults = {"/collective_rpc": [500] * 9}  # not waited for: it can't see the folder
    with pytest.raises(TrainingError, match="It must see"):
        VLLMSampler(server.url).sync(learner)


PASSING_FAULTS = [429, "html", 503, "cut", 500, "delayed", 502, "dropped", 408, (429, {"Retry-After": "soon"}), 504]


def test_a_server_that_fails_one_request_in_five_changes_nothing_and_samples_nothing_twice(start):
    def run():
        server.answered.clear()
        trainer = trainer_for(llama(), rewards=spread, sampler=VLLMSampler(server.url), max_steps=4, max_new_tokens=2)
        trainer.fit()
        return weights(trainer.model), sorted((each["seed"], each["prompt"]) for each in server.answered)

    server = start(processes=4)
    expected, requests = run()
    server.faults["any"] = faults = [each for fault in PASSING_FAULTS * 20 for each in (*[None] * 4, fault)]
    before = len(faults)
    disturbed, same_requests = run()
    assert before - len(faults) >= 5 * 8
    assert_close(disturbed, expected, 0)
    assert same_requests == requests and len(requests) == 4 * (2 + 3)  # each step's probe and prompts


@pytest.mark.parametrize("lora", [False, True])
def test_every_route_outlasts_every_passing_fault(lora, start):
    server = start(lora=lora)
    model = add_lora(load_model(server.model, strategy=SingleDevice()), 2) if lora else llama(1)
    learner, sampler = synced(server.url, model)
    routes = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"] if lora else set(server.requests)
    server.faults = {route: [each for each in PASSING_FAULTS if each != "delayed"] for route in routes}
    learner.forward_backward(ROWS)
    learner.step()
    sampler.prepare(learner)
    sampler.sync(learner)
    assert largest_gap(learner.model, sampler.sample(PROMPTS, SETTINGS, [1, 2])) < 1e-4
    assert len(server.adapters) == lora and (lora or not any(server.faults.values()))


def test_retry_after_is_waited_for_and_truncation_reaches_the_server(start):
    server = start()
    _, sampler = synced(server.url)
    server.faults["/v1/completions"], started = [(429, {"Retry-After": "0.3"})], time.monotonic()
    sampler.sample(PROMPTS[:1], SamplingSettings(max_new_tokens=1, top_k=5, top_p=0.9), [1])
    assert time.monotonic() - started >= 0.3
    assert [(each["top_k"], each["top_p"]) for each in server.answered[-2:]] == [(0, 1), (5, 0.9)]


def test_only_a_server_that_makes_no_progress_times_out(start):
    server, polls = start(), threading.Semaphore(0)

    def working(metrics=server.metrics):
        server.tokens += 1
        polls.release()
        return metrics()

    def after_three_timeouts(answer):
        assert all(polls.acquire(timeout=30) for _ in range(12))
        return answer

    server.metrics = working
    _, sampler = synced(server.url, timeout=0.2, retry_seconds=0.2)
    polls, server.faults["/v1/completions"], server.requests = threading.Semaphore(0), [after_three_timeouts], []
    sampler.sample(PROMPTS[:1], SETTINGS, [1])
    assert server.requests.count("/v1/completions") == 1
    server.faults["/v1/completions"] = [429] * 60  # for longer than retry_seconds, while it serves others
    sampler.sample(PROMPTS[:1], SETTINGS, [1])
    del server.metrics
    with server.lock, pytest.raises(TrainingError, match=r"no progress for 0\.2 s"):
        sampler.sample(PROMPTS[:1], SETTINGS, [1])


@pytest.mark.parametrize(("processes", "lora"), [(1, False), (4, False), (1, True)])
def test_a_restart_within_a_batch_is_noticed_and_earlier_answers_are_kept(processes, lora, start):
    server = start(processes=processes, lora=lora)
    model = add_lora(load_model(server.model, strategy=SingleDevice()), 2) if lora else llama()
    learner, sampler = synced(server.url, model)
    learner.forward_backward(ROWS)
    learner.step()
    sampler.sync(learner)
    for _ in range(4):  # until it has met several processes
        sampler.sample(PROMPTS[:1], SamplingSettings(max_new_tokens=1), [1])
    assert sum(route in ("/collective_rpc", "/v1/load_lora_adapter") for route in server.requests) == 2

    def restart_after_a_check(answer):
        server.faults.clear()
        server.reset()
        return answer

    # One prompt is answered, and the other is refused until the server has restarted.
    server.faults = {"/v1/completions": [None, *[503] * 999]}
    server.faults["/server_info"] = [restart_after_a_check]
    server.answered.clear()
    assert largest_gap(learner.model, sampler.sample(PROMPTS, SETTINGS, [7, 8])) < 1e-4
    assert processes > 1 or [each["seed"] for each in server.answered].count(server.answered[0]["seed"]) == 1


def test_endless_restarts_and_several_servers_at_one_address_are_named(start):
    server = start()
    _, sampler = synced(server.url)
    server.faults["/server_info"] = [lambda answer: (server.reset(), answer)[1]] * 99
    with pytest.raises(TrainingError, match="restarted 5 times"):
        sampler.sample(PROMPTS, SETTINGS, [1, 2])
    server.faults.clear()
    server.instances.append("a replica's")
    with pytest.raises(TrainingError, match="Several vLLM servers"):
        for _ in range(20):
            sampler.sample(PROMPTS, SETTINGS, [1, 2])


def test_raw_logprobs_no_server_and_a_bad_url_are_refused(start):
    with pytest.raises(UsageError, match="separate servers"):
        synced(start(parallel={"data_parallel_hybrid_lb": True}).url)
    with pytest.raises(UsageError, match="ignore the temperature"):
        synced(start(logprobs_mode="raw_logprobs").url)
    with pytest.raises(UsageError, match=r"(?s)unavailable.*vllm serve"):
        synced(f"http://127.0.0.1:{free_port()}", retry_seconds=0)
    with pytest.raises(UsageError, match="must be like"):
        VLLMSampler("localhost:8000")


@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_stays_down_ends_the_run_with_its_last_step_saved(lag, start, tmp_path):
    server = start()

    def run(**options):
        sampler = VLLMSampler(server.url, retry_seconds=0.2)
        options |= {"max_steps": 5, "max_lag": lag, "output_dir": str(tmp_path / "run"), "max_new_tokens": 2}
        return trainer_for(llama(), rewards=spread, sampler=sampler, **options).fit()

    with pytest.raises(TrainingError, match="unavailable"):
        run(callbacks=[lambda _, record: record["step"] == 2 and server.kill()])
    assert (tmp_path / "run/checkpoints/step-000002").exists()
    server.start()
    assert run()["step"] == 5


def test_the_recipe_samples_from_the_url(start, tmp_path):
    server = start()
    (tmp_path / "rows.jsonl").write_text('{"question": "One?", "answer": 1}\n')
    flags = f"--data {tmp_path}/rows.jsonl --output-dir {tmp_path}/run --max-new-tokens 2 --max-steps 2 --max-lag 1"
    run(shlex.split(f"grpo_qwen --model {server.model} --sampler-url {server.url} {flags}"))
    assert server.requests.count("/collective_rpc") == 2 and (tmp_path / "run/sampler").is_dir()
