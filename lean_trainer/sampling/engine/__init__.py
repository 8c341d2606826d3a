"""The decoding engine for the packed path. This is the host's loop: `scheduler` gives out slots, `runner` computes."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lean_trainer.kernels.kv_cache import CacheShape
from lean_trainer.kernels.portable import Kernels
from lean_trainer.objectives.causal_lm.packing import build_pack, run_backbone
from lean_trainer.sampling.drawing import check_prompts
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.engine.scheduler import Scheduler
from lean_trainer.sampling.protocol import (
    GATHERING_SECONDS,
    Completion,
    Dialogue,
    Request,
    SamplingSettings,
    SingleTurn,
)

logger = logging.getLogger("lean_trainer")
# More rows than slots, so that recorded steps are replayed across a refill.
CHECK_REQUESTS = [Request([1, 0, 1], 0, 4, (0, 1)), Request([0], 1, 4, (2, 3)), Request([1, 1, 0, 0], 2, 4, (4, 5))]
CHECK_SETTINGS = SamplingSettings(group_size=2, max_new_tokens=4)
CHECK_SHAPE = CacheShape(rows=4, new_tokens=4, prompts=2, prompt_tokens=4)


class Engine:
    """Serves a dialogue from one cache. It reads no clock: what it does follows from the answers that it gets."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.shape, runner.rows_per_prompt)

    def run(self, groups: Sequence[Sequence[Request]], dialogue: Dialogue) -> list[Request]:
        """Until the dialogue is over, or nothing is left to run but requests that need another cache. Returns those."""
        scheduler, runner, gather = self.scheduler, self.runner, GATHERING_SECONDS
        deferred: list[Request] = []
        for group in groups:
            scheduler.add(*group)
        while scheduler.waiting or scheduler.running or (dialogue.unanswered and not deferred):
            new_prompts, started = scheduler.refill()
            if new_prompts:
                runner.prefill(new_prompts)
            runner.start(started)
            lengths, finished = self.check_finished()
            for slot, completion in finished.items():
                sequence = scheduler.running[slot]
                scheduler.pause(sequence, completion.token_ids)
                # Tokens past a stop string are dropped, but in a full ring they have replaced some that are needed.
                if lengths[slot] > max(sequence.cached + 1, runner.shortest_ring):
                    sequence.cached = 0
                dialogue.reply(sequence.context, completion)
            if scheduler.running:
                answers = dialogue.answers(wait=False, gather=gather if finished else 0)
            elif scheduler.waiting or deferred:  # the last chance for paused sequences, before they are evicted
                answers = dialogue.answers(wait=False, gather=GATHERING_SECONDS, stalled=True)
            else:
                answers = dialogue.answers(wait=True, gather=gather)
            if dialogue.unanswered:  # the answers are slow, so from now on the others don't wait for them
                gather = 0
            deferred += self.resume(answers)
            # All or none: if they started one by one, a cache that is too small for them would never be replaced.
            if deferred and scheduler.can_start(deferred):
                for request in deferred:
                    scheduler.add(request)
                deferred = []
            elif scheduler.running and not (finished or answers):
                runner.decode(scheduler, lengths)
        return deferred

    def check_finished(self) -> tuple[list[int], dict[int, Completion]]:
        """Wait for the device. Returns every slot's length, and by slot the turns that have ended."""
        tokens, running = self.runner.tokens, self.scheduler.running
        lengths, live = torch.stack([tokens.lengths, tokens.live]).tolist()
        finished = [slot for slot in running if not live[slot]]
        if tokens.settings.stop_strings:
            going_on = [slot for slot in running if live[slot]]
            finished += tokens.stop_at_strings(going_on, self.runner.kernels.steps_between_checks)
        completions = tokens.completions(finished) if finished else []
        return lengths, dict(zip(finished, completions, strict=True))

    def resume(self, answers: dict[int, Request | None]) -> list[Request]:
        """Start the turns that go on from what their slots hold. Returns the others, which must be computed whole."""
        check_prompts([request.prompt for request in answers.values() if request], self.runner.network.vocabulary)
        resumed, others = [], []
        for context, request in answers.items():
            if request and (sequence := self.scheduler.resume(context, request)):
                resumed.append(sequence)
            else:
                self.scheduler.release(context)
                others += [request] if request else []
        self.runner.start(resumed)
        return others


# The engine's check of itself: its faster ways are tried on a few tokens, and any that fails is turned off


def working_ways(network: Network, kernels: Kernels, *, compile: bool) -> tuple[bool, bool]:
    """Whether steps may be recorded, and whether blocks may be compiled."""
    if not (kernels.records_steps or compile):
        return False, False
    error = partial(_error, network, kernels)
    bound = 3 * error() + 0.02  # the plain engine's own rounding sets the scale

    def passes(title: str, *trials: Callable[[], float]) -> bool:
        try:
            worst = max(trial() for trial in trials)
            problem = None if worst <= bound else f"its log-probabilities are off by {worst:.3g}"
        except Exception as failure:  # a model's step may wait for the host, or the machine may lack a C compiler
            problem = f"{type(failure).__name__}: {' '.join(str(failure).split()):.300}"
        if problem:
            logger.warning("The sampler runs without %s, which failed its check: %s", title, problem)
        return problem is None

    # A capture that fails can leave CUDA unusable, so a sync is looked for before any capture.
    records = kernels.records_steps and passes(
        "graphs", lambda: error(record=kernels.forbidding_sync()), lambda: error(record=kernels.recorder())
    )
    record = kernels.recorder() if records and compile else None
    return records, compile and passes("compiled blocks", lambda: error(record=record, compiled=True))


def _error(network: Network, kernels: Kernels, **options: Any) -> float:
    """The mean gap between an engine's log-probabilities and those of a portable pass over its whole rows."""
    dialogue = SingleTurn()
    engine = Engine(Runner(network, kernels, CHECK_SHAPE, CHECK_SETTINGS, **options))
    engine.run([[request] for request in CHECK_REQUESTS], dialogue)
    pairs = [
        (request.prompt, dialogue.completions[context]) for request in CHECK_REQUESTS for context in request.contexts
    ]
    pack, places = build_pack([np.append(prompt, each.token_ids[:-1]) for prompt, each in pairs], share=False)
    pack, portable = pack.to(kernels.device), Kernels(kernels.device, kernels.dtype)
    hidden = run_backbone(
        network.backbone, pack.input_ids, pack.position_ids, partial(portable.attention, pack.segments)
    )
    sources = np.concatenate([place[-CHECK_SETTINGS.max_new_tokens :] for place in places])
    logprobs = network.logits(hidden[sources]).log_softmax(-1).cpu()
    tokens = torch.tensor([each.token_ids for _, each in pairs]).view(-1, 1)
    sampled = torch.tensor([each.logprobs for _, each in pairs]).view(-1, 1)
    return (logprobs.gather(1, tokens) - sampled).abs().mean().item()
