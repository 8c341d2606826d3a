from lean_trainer.objectives.causal_lm.probe import enable_packing  # noqa: F401  # MOVED
