"""A subclass of a built-in sampler that overrides only one of the protocol's two methods still gets that call."""

from lean_trainer.learner import Learner
from lean_trainer.sampling.protocol import Sampler


def overrides(sampler: Sampler, method: str, *, but_not: str) -> bool:
    """Whether `method` was replaced further down than `but_not`, the faster method that would stand in for it."""
    owners = (vars(owner) for owner in (sampler, *type(sampler).__mro__))
    return but_not not in next(names for names in owners if method in names or but_not in names)


def send_named_weights(sampler: Sampler, learner: Learner) -> None:
    weights = learner.named_weights(dtype=learner.dtype)
    sampler.load_weights(weights)
    for _ in weights:  # gathering each tensor is a collective, even if this rank's sampler doesn't want it
        pass
