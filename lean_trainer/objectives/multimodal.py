from lean_trainer.objectives.causal_lm import Multimodal  # noqa: F401  # MOVED
