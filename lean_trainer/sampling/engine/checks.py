"""Tries the engine's faster ways on a few tokens, and turns off any that fails."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from lean_trainer.kernels.kv_cache import CacheShape
from lean_trainer.kernels.portable import Kernels, Recorder, Step
from lean_trainer.lm.attention import run_backbone
from lean_trainer.lm.packing import build_pack
from lean_trainer.sampling.engine import Engine
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.protocol import SamplingSettings
from lean_trainer.sampling.turns import Request, SingleTurn

logger = logging.getLogger("lean_trainer")
# More rows than slots, so that recorded steps are replayed across a refill.
REQUESTS = [Request([1, 0, 1], 0, 4, (0, 1)), Request([0], 1, 4, (2, 3)), Request([1, 1, 0, 0], 2, 4, (4, 5))]
SETTINGS = SamplingSettings(group_size=2, max_new_tokens=4)
SHAPE = CacheShape(rows=4, new_tokens=4, prompts=2, prompt_tokens=4)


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

    def without_sync(step: Step) -> Step:
        def guarded() -> None:
            with kernels.forbidding_sync():
                step()

        return guarded

    def recorder() -> Recorder | None:
        return kernels.recorder() if records else None

    # A capture that fails can leave CUDA unusable, so a sync is looked for before any capture.
    records = kernels.records_steps and passes(
        "graphs", lambda: error(record=without_sync), lambda: error(record=kernels.recorder())
    )
    return records, compile and passes("compiled blocks", lambda: error(record=recorder(), compiled=True))


def _error(network: Network, kernels: Kernels, **options: Any) -> float:
    """The mean gap between an engine's log-probabilities and those of a portable pass over its whole rows."""
    dialogue = SingleTurn()
    with closing(Runner(network, kernels, SHAPE, SETTINGS, **options)) as runner:
        Engine(runner).run(REQUESTS, dialogue)
    pairs = [(request.prompt, dialogue.completions[episode]) for request in REQUESTS for episode in request.episodes]
    pack, places = build_pack([np.append(prompt, each.token_ids[:-1]) for prompt, each in pairs], share=False)
    pack, portable = pack.to(kernels.device), Kernels(kernels.device, kernels.dtype)
    hidden = run_backbone(
        network.backbone, pack.input_ids, pack.position_ids, partial(portable.attention, pack.segments)
    )
    sources = np.concatenate([place[-SETTINGS.max_new_tokens :] for place in places])
    logprobs = network.logits(hidden[sources]).log_softmax(-1).cpu()
    tokens = torch.tensor([each.token_ids for _, each in pairs]).view(-1, 1)
    sampled = torch.tensor([each.logprobs for _, each in pairs]).view(-1, 1)
    return (logprobs.gather(1, tokens) - sampled).abs().mean().item()
