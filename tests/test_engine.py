"""The decoding engine: recorded steps, refills, the cache's size, and the random numbers."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from episodes import spread, trainer_for
from helpers import assert_close, decoder, plain_logprobs, token_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from lean_trainer import Learner, TrainingError, UsageError
from lean_trainer.kernels.cpu import CpuKernels
from lean_trainer.kernels.kv_cache import CacheShape, LayerCache
from lean_trainer.kernels.portable import Kernels
from lean_trainer.models import add_lora
from lean_trainer.objectives.causal_lm.probe import enable_packing
from lean_trainer.rl import LocalSampler, SamplingSettings, Turn
from lean_trainer.sampling import local
from lean_trainer.sampling.drawing import TokenBuffer, draw, exponential_noise, stream_of
from lean_trainer.sampling.engine import Engine
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.engine.scheduler import Scheduler, plan_cache
from lean_trainer.sampling.protocol import Request

PROMPTS = [row["input_ids"] for row in token_rows(6)]
SETTINGS = SamplingSettings(group_size=3, max_new_tokens=24, temperature=0.9, stop_token_ids=tuple(range(1, 12)))


def loaded(model, **options):
    sampler = LocalSampler(model, **options)
    sampler.load_weights(model.named_parameters())
    return sampler


def tokens(sampler, prompts=PROMPTS, settings=SETTINGS):
    return [[c.token_ids for c in group] for group in sampler.sample(prompts, settings, range(len(prompts)))]


def recording(side, graphs):
    """Kernels that, like a CUDA graph, run a step's Python once and then repeat its operations on the same memory."""

    class Recording(side):
        records_steps, kept_cache_bytes, smallest_batch = True, 2**30, 8
        span = Kernels.span

        def recorder(self):
            def record(step):
                own = []

                def run():
                    if own:
                        return own[0]()
                    own.append(make_fx(lambda: step())())
                    graphs.append(own[0])

                return run

            return record

    return Recording


@cache
def two_models_and_their_tokens():
    models = [decoder("qwen2", seed, intermediate_size=1024) for seed in (0, 1)]  # large enough to be prepacked
    return models, [tokens(loaded(model)) for model in models]


def replay_across_refills_and_new_weights(side, monkeypatch, plant=lambda: None):
    models, expected = two_models_and_their_tokens()
    assert expected[0] != expected[1]
    monkeypatch.setattr(local, "kernels_for", recording(side, graphs := []))
    sampler = loaded(models[0], max_rows=5)
    graphs.clear()  # the one that the sampler's own check made
    plant()
    assert tokens(sampler) == expected[0]
    sampler.load_weights(models[1].named_parameters())
    assert tokens(sampler) == expected[1]
    assert len(graphs) == 1
    assert "lift_fresh" not in graphs[0].code  # a tensor made from the host's values


@pytest.mark.parametrize("side", [Kernels, CpuKernels])
def test_one_recorded_step_gives_the_eager_tokens_across_refills_and_new_weights(side, monkeypatch, caplog):
    replay_across_refills_and_new_weights(side, monkeypatch)
    assert "failed its check" not in caplog.text


def plant_sync(monkeypatch):
    append = TokenBuffer.append
    monkeypatch.setattr(TokenBuffer, "append", lambda own, *rest: (own.live.any().item(), append(own, *rest))[1])


def plant_reallocation(monkeypatch):
    store_rows = LayerCache.store_rows

    def reallocating(cache, *arguments):
        cache.values = cache.values.clone()
        store_rows(cache, *arguments)

    monkeypatch.setattr(LayerCache, "store_rows", reallocating)


@pytest.mark.parametrize(("plant", "error"), [(plant_sync, RuntimeError), (plant_reallocation, AssertionError)])
@pytest.mark.slow
def test_that_test_fails_on_a_planted_fault(plant, error, monkeypatch):
    with pytest.raises(error, match=r"tracing tensor|assert \[\["):
        replay_across_refills_and_new_weights(Kernels, monkeypatch, lambda: plant(monkeypatch))


@pytest.mark.parametrize("plant", [plant_sync, plant_reallocation])
def test_the_sampler_finds_such_a_fault_itself_and_stops_recording(plant, monkeypatch, caplog):
    expected = tokens(loaded(decoder()))
    monkeypatch.setattr(local, "kernels_for", recording(Kernels, []))
    plant(monkeypatch)
    assert tokens(loaded(decoder())) == expected
    assert "without graphs" in caplog.text


@pytest.mark.slow
def test_compiled_blocks_decode_the_same_tokens_with_one_graph(caplog):
    torch.compiler.reset()
    sampler = loaded(decoder("qwen2"), compile=True, max_rows=7)
    sampler._kernels.smallest_batch = 2  # as on CUDA: a batch of one row is a graph of its own
    with torch.compiler.set_stance("fail_on_recompile"):
        assert tokens(sampler) == tokens(loaded(decoder("qwen2")))
    assert sampler._compiled and "failed its check" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_the_number_of_compiled_graphs_doesnt_grow_with_the_depth(adapted, monkeypatch, caplog):
    graphs, counts = [], []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    for layers in (2, 36):
        torch.compiler.reset()
        graphs.clear()
        model = decoder("qwen2", num_hidden_layers=layers)
        model = add_lora(model, 2) if adapted else model
        sampler = LocalSampler(model, dtype=torch.bfloat16, compile=True)
        sampler.sync(Learner(model))
        tokens(sampler, settings=SamplingSettings(group_size=2, max_new_tokens=3))
        counts.append(len(graphs))
    assert counts == [1, 1] and "failed its check" not in caplog.text


def test_a_dropped_sampler_frees_its_kept_cache_without_the_garbage_collector(engines, monkeypatch):
    monkeypatch.setattr(CpuKernels, "kept_cache_bytes", 2**30)
    sampler = loaded(decoder())
    gc.disable()
    try:
        tokens(sampler)
        assert engines[0][0]() is not None
        del sampler
        assert engines[0][0]() is None
    finally:
        gc.enable()


def test_the_padded_path_turns_off_cudnn_attention_unless_another_thread_may_be_training():
    sampler, allowed = loaded(decoder("lfm2")), set()
    sampler._copy.model.register_forward_pre_hook(lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled()))
    tokens(sampler, [[3]], SamplingSettings(max_new_tokens=2))
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()
    allowed.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(tokens, sampler, [[3]], SamplingSettings(max_new_tokens=2)).result()
    assert allowed == {True}


def test_finished_rows_are_refilled_and_each_prompt_runs_once(monkeypatch):
    sampler, prefilled, sizes, step = loaded(decoder(), max_rows=8), [], [], Runner.decode_step
    prefill = Runner._prefill_pack
    monkeypatch.setattr(Runner, "decode_step", lambda own, size, *rest: (sizes.append(size), step(own, size, *rest)))
    monkeypatch.setattr(Runner, "_prefill_pack", lambda e, ps, at: (prefilled.extend(ps), prefill(e, ps, at)))
    prompts = [row["input_ids"] for row in token_rows(16)]
    ragged = SamplingSettings(group_size=4, max_new_tokens=200, stop_token_ids=tuple(range(8)))
    lengths = [len(ids) for group in tokens(sampler, prompts, ragged) for ids in group]
    assert sorted(prompt.tolist() for prompt in prefilled) == sorted(prompts)
    in_fixed_batches = sum(max(lengths[start : start + 8]) for start in range(0, len(lengths), 8))
    assert len(sizes) < 0.7 * in_fixed_batches
    assert sum(sizes) < 1.2 * sum(lengths)


@pytest.fixture
def engines(monkeypatch):
    """For each engine that runs: a weak reference to it, and the bytes of its cache."""
    found, run = [], Engine.run

    def noting(engine, *arguments):
        def storages():
            tensors = [t for cache in engine.runner.caches for t in vars(cache).values() if isinstance(t, torch.Tensor)]
            return [(t.data_ptr(), t.untyped_storage().nbytes()) for t in tensors]

        before, result = storages(), run(engine, *arguments)
        assert storages() == before
        found.append((weakref.ref(engine.runner), sum(size for _, size in before)))
        return result

    monkeypatch.setattr(Engine, "run", noting)
    return found


@pytest.mark.parametrize(("budget", "new_tokens"), [(24_000, 24), (50_000, 33), (100_000, 33)])
def test_the_cache_stays_within_its_budget_and_changes_no_token(budget, new_tokens, engines):
    asked = SamplingSettings(group_size=3, max_new_tokens=new_tokens, stop_token_ids=(1, 2, 3))
    assert tokens(loaded(decoder(), cache_gib=budget / 2**30), settings=asked) == tokens(
        loaded(decoder()), settings=asked
    )
    assert budget / 2 < engines[0][1] <= budget < engines[1][1]


def test_a_prompt_is_stored_once(engines):
    tokens(loaded(decoder()), [[5] * 100], SamplingSettings(group_size=8, max_new_tokens=2))
    assert engines[0][1] == (100 + 8 * 2) * (2 * 2 * 2 * 8) * 4  # tokens, layers x (key, value) x heads x dim, bytes


@pytest.mark.parametrize(("copies", "stored"), [((4, 4, 3), 3), ((9, 1, 1), 11)])
def test_equal_prompts_with_their_own_seeds_are_stored_once_unless_that_is_rare(copies, stored, engines):
    prompts = [[5 + number] * 100 for lap in range(9) for number, count in enumerate(copies) if lap < count]
    sampler, asked = loaded(decoder()), SamplingSettings(max_new_tokens=3)
    together = tokens(sampler, prompts, asked)
    assert stored * 100 < engines[0][1] / 256 < (stored + 1) * 100  # a token takes 256 bytes
    assert together == [[sampler.sample([p], asked, [seed])[0][0].token_ids] for seed, p in enumerate(prompts)]


def test_a_head_that_is_kept_in_fp32_computes_in_fp32():
    rule = enable_packing(model := decoder().eval().requires_grad_(False)).rule
    model.model.bfloat16()
    hidden = torch.linspace(-1, 1, 32, dtype=torch.bfloat16)[None]
    assert torch.equal(Network(model, rule).logits(hidden), model.lm_head(hidden.float()))


def test_the_memory_goes_back_at_the_end_of_a_rollout(engines):
    sampler = loaded(decoder())
    gc.disable()
    try:
        tokens(sampler)
        assert engines[0][0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
def test_what_cannot_be_sampled_is_refused(kind):
    with pytest.raises(UsageError, match="One completion needs"):
        tokens(loaded(decoder(kind), cache_gib=1e-6))
    sampler = loaded(model := decoder(kind))
    with pytest.raises(UsageError, match="Prompt 1: token id 131"):
        tokens(sampler, [[1], [2, 131]])
    for bad in ({"max_new_tokens": 0}, {"group_size": 0}, {"temperature": -1.0}):
        with pytest.raises(UsageError, match="Sampling needs"):
            tokens(sampler, settings=SamplingSettings(**bad))
    sampler.load_weights((name, t * math.nan) for name, t in model.named_parameters())
    with pytest.raises(TrainingError, match="not finite"):
        tokens(sampler)
    sampler.load_weights(model.named_parameters())
    assert tokens(sampler) == tokens(loaded(model)) and tokens(sampler, []) == []


@pytest.mark.parametrize(("kind", "together"), [("lfm2", True), ("qwen3_5_text", True), ("rwkv", False)])
def test_the_padded_path_decodes_all_prompts_together_if_padding_changes_nothing(kind, together):
    sampler, batches = loaded(model := decoder(kind).eval()), []
    sampler._copy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: batches.append(len(ids[0])))
    groups = sampler.sample(PROMPTS, SETTINGS, range(len(PROMPTS)))
    assert (set(batches) == {18}) == together
    for prompt, (completion, *_) in zip(PROMPTS, groups, strict=True):
        expected = plain_logprobs(model, {"input_ids": prompt + completion.token_ids}, 0.9)[len(prompt) - 1 :]
        assert_close(torch.tensor(completion.logprobs), expected, 1e-4)


def test_the_padded_path_keeps_to_the_budget():
    # One attention layer's keys and values for every token, and one convolution's state.
    row_bytes = (max(map(len, PROMPTS)) + 24) * 2 * 2 * 8 * 4 + 32 * 3 * 4
    sampler, batches = loaded(decoder("lfm2"), cache_gib=4.5 * row_bytes / 2**30), []
    sampler._copy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: batches.append(len(ids[0])))
    assert tokens(sampler) == tokens(loaded(decoder("lfm2")))
    assert max(batches) == 4


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20), st.integers(0, 400), st.randoms())
def test_the_scheduler_runs_each_completion_once_beside_its_own_prompt(prompts, group, most_rows, room, random):
    shape = plan_cache(CacheShape(most_rows, 7, prompts, 11), group, room)
    assert 1 <= shape.rows <= most_rows and shape.tokens <= max(room, 18)
    scheduler, stored, computed, ran = Scheduler(shape, min(group, shape.rows)), {}, [], []
    for number in range(prompts):
        scheduler.add(Request([number], 0, 1, range(number * group, (number + 1) * group)))
    while scheduler.waiting or scheduler.running or scheduler.paused:
        new_prompts, started = scheduler.refill()
        assert scheduler.running or not scheduler.waiting
        computed += [prompt.token_ids[0] for prompt in new_prompts]
        stored |= {prompt.slot: prompt.token_ids[0] for prompt in new_prompts}
        ran += [sequence.context for sequence in started]
        held = [each.slot for each in (*scheduler.running.values(), *scheduler.paused.values())]
        assert sorted([*held, *scheduler.free_slots]) == list(range(shape.rows))
        # Only a full prompt cache leaves a slot empty.
        assert not (scheduler.waiting and scheduler.free_slots and scheduler.free_prompt_slots)
        slots, cells, rows = scheduler.layout(size := random.randint(len(scheduler.running) or 1, shape.rows))
        assert slots == sorted(set(slots)) and len(slots) == size and max(rows) < size
        for slot, sequence in scheduler.running.items():
            cell = cells[slots.index(slot)]
            assert slots[rows[cell]] == slot and stored[cell // scheduler.rows_per_prompt] == sequence.context // group
        for sequence in random.sample(list(scheduler.running.values()), random.randint(0, len(scheduler.running))):
            scheduler.pause(sequence, [0])
        for sequence in random.sample(list(scheduler.paused.values()), len(scheduler.paused) // 2):
            scheduler.resume(sequence.context, Request(sequence.history, 0, 1, [sequence.context]))
        if scheduler.paused:
            scheduler.release(min(scheduler.paused))
        elif scheduler.running:
            scheduler.pause(scheduler.running[min(scheduler.running)], [0])
    assert computed == list(range(prompts)) and ran == list(range(prompts * group))


class Script:
    """A dialogue of generators, which yield `{number: prompt or None}` and are sent `{number: tokens}`.

    A number that a generator doesn't mention again stays unanswered until the generator ends.
    """

    def __init__(self, agents, first, *, only_on_wait=False):
        self.agents, self.only_on_wait = agents, only_on_wait
        self.asked, self.log, self.replies, self.ready = {}, [], [{} for _ in agents], []
        self.owed, self.owner = set(), {}
        for agent, number in enumerate(first.contexts):
            next(agents[agent])
            self.asked[number], self.owner[number] = (first.prompt, first.seed, agent), agent

    @property
    def unanswered(self):
        return len(self.owed)

    def reply(self, context, completion):
        self.log.append((*self.asked.pop(context), completion))
        self.owed.add(context)
        self.replies[agent := self.owner[context]][context] = completion.token_ids
        self.ready += [] if agent in map(self.owner.get, self.asked) else [agent]

    def answers(self, *, wait, gather, stalled=False):
        assert self.ready or not wait, "the engine waits for an answer that needs the engine"
        found = {}
        while self.ready and (wait or not self.only_on_wait):
            agent = self.ready.pop(0)
            replies, self.replies[agent] = self.replies[agent], {}
            try:
                calls = self.agents[agent].send(replies)
            except StopIteration:
                calls = dict.fromkeys(number for number in self.owed if self.owner[number] == agent)
            for number, prompt in calls.items():
                self.owed.discard(number)
                found[number] = prompt and Request(prompt, number + len(prompt), 6, [number])
                if prompt:
                    self.asked[number], self.owner[number] = (prompt, found[number].seed, 0), agent
        return found


def branching_agent(number, prompt):
    history = prompt + (yield)[number]
    # Two calls at once, of which one is longer than any first prompt, while the first context stays unanswered.
    replies = yield {number + 1: [7, number % 131], number + 2: list(range(20, 34))}
    history += replies[number + 1]
    history = history + (yield {number: history, number + 1: None})[number]
    yield {number + 1: [7, number % 131, *replies[number + 1], 9]}  # it was over
    yield {number + 2: [5] * 30}  # it doesn't extend what its slot holds
    yield {number: history + list(range(60))}  # it outgrows its slot


@pytest.mark.parametrize(
    ("kind", "max_rows", "only_on_wait"),
    [("qwen2", 256, False), ("qwen2", 256, True), ("qwen2", 1, False), ("qwen2", 3, True), ("lfm2", 256, False)],
)
def test_contexts_that_open_wait_and_come_back_get_what_sample_gives(kind, max_rows, only_on_wait):
    first, numbers = [3, 4, 5], [900, 10, 4000, 70]
    asked = SamplingSettings(max_new_tokens=6, stop_token_ids=tuple(range(1, 25)))
    request = Request(first, 5, 6, numbers)
    script = Script([branching_agent(number, first) for number in numbers], request, only_on_wait=only_on_wait)
    sampler = loaded(decoder(kind), max_rows=max_rows)
    sampler.converse([request], asked, script, 24)
    assert len(script.log) == 7 * len(numbers) and not script.owed
    prompts, seeds, samples, completions = zip(*script.log, strict=True)
    groups = loaded(decoder(kind)).sample(prompts, replace(asked, group_size=len(numbers)), seeds)
    for group, sample, completion in zip(groups, samples, completions, strict=True):
        assert completion.token_ids == group[sample].token_ids
        assert completion.logprobs == pytest.approx(group[sample].logprobs, abs=1e-4)


def test_the_fresh_contexts_of_a_group_decode_together(monkeypatch):
    def agent(number):
        yield
        yield {number: None, number + 100: [number + 1, 2]}

    sizes, step = [], Runner.decode_step
    monkeypatch.setattr(Runner, "decode_step", lambda own, size, *rest: (sizes.append(size), step(own, size, *rest)))
    request = Request([3, 4, 5], 0, 6, range(8))
    script = Script([agent(number) for number in range(8)], request)
    loaded(decoder()).converse([request], SamplingSettings(), script, 24)
    assert sizes == [8] * 10


def test_more_episodes_than_slots_are_each_computed_once_in_lockstep():
    class Talker:
        def __init__(self, row):
            pass

        def step(self, reply):
            return Turn([{"role": "user", "content": "On."}])

    def tokens_computed(**options):
        sampler, counts = LocalSampler(model := decoder(), max_rows=4), []
        sampler._copy.model.get_input_embeddings().register_forward_pre_hook(lambda _, i: counts.append(i[0].numel()))
        trainer_for(
            model, sampler=sampler, environment=Talker, rewards=spread, max_turns=4, max_steps=1, **options
        ).fit()
        return sum(counts)

    assert tokens_computed(importance_cap=2.0) < 1.2 * tokens_computed()


def test_a_later_prompt_with_a_bad_id_is_refused():
    def agent():
        yield {0: [3, *(yield)[0], 131]}

    request = Request([3], 0, 2, [0])
    with pytest.raises(UsageError, match="token id 131 is outside"):
        loaded(decoder()).converse([request], SamplingSettings(), Script([agent()], request), 24)


def test_the_noise_is_splitmix64s():
    def exponential(state):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = ((state % 2**64) ^ (state % 2**64 >> shift)) * factor
        return -math.log1p(-(state % 2**63) / 2**63)

    stream = stream_of(2**70, 3)
    expected = [exponential(stream + counter * 0x9E3779B97F4A7C15) for counter in range(20, 24)]
    assert exponential_noise(torch.tensor([stream]), torch.tensor([5]), 4)[0].tolist() == pytest.approx(expected, 1e-4)


def test_the_noise_is_exponential_and_independent_across_seeds_samples_positions_and_lanes():
    streams = torch.tensor([stream_of(seed, sample) for seed in range(24) for sample in range(24)])
    noise = exponential_noise(streams.repeat_interleave(24), torch.arange(24).repeat(len(streams)), 24)
    uniform = (-noise.double()).exp().view(24, 24, 24, 24)
    count = uniform.numel()
    assert (uniform.flatten().sort().values - torch.arange(count) / count).abs().max() < 1.95 / count**0.5  # KS, 0.1%
    for dim in range(4):
        cells = (uniform * 16).long() * 16 + (uniform.roll(1, dim) * 16).long()
        chi_squared = ((cells.flatten().bincount(minlength=256) - count / 256) ** 2).sum() / (count / 256)
        assert chi_squared < 255 + 4 * math.sqrt(2 * 255)


@pytest.mark.parametrize("varying", ["seed", "sample", "position"])
def test_tokens_follow_the_softmax_down_to_the_rare_ones(varying):
    draws, logits = 60_000, torch.linspace(0, -4, 50)[torch.arange(50) * 7 % 50]
    logits[[3, 49]] = -torch.inf
    keys = [(n * (varying == "seed"), n * (varying == "sample")) for n in range(draws)]
    streams, positions = torch.tensor([stream_of(*key) for key in keys]), torch.arange(draws) * (varying == "position")
    drawn, logprobs = draw(logits.expand(draws, -1), 0.7, streams, positions)
    counts, expected = drawn.bincount(minlength=50), (logits / 0.7).softmax(0) * draws
    assert counts[[3, 49]].tolist() == [0, 0]
    assert ((counts - expected) ** 2 / expected).nansum() < 47 + 4 * math.sqrt(2 * 47)
    assert_close(logprobs, (logits / 0.7).log_softmax(0)[drawn])
