from lean_trainer.models.structure import max_positions  # noqa: F401  # MOVED
