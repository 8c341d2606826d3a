from lean_trainer.objectives.causal_lm.attention import ATTENTION_NAME, run_backbone  # noqa: F401  # MOVED
