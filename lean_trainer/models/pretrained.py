from lean_trainer.models.loading import empty_model  # noqa: F401  # MOVED
