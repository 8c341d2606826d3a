from lean_trainer.objectives.causal_lm.packing import ATTENTION_NAME, run_backbone  # noqa: F401  # MOVED
