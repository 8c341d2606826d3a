from lean_trainer.cli.failures import memory_advice  # noqa: F401  # MOVED
