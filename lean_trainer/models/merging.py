from lean_trainer.models.lora import stored_names  # noqa: F401  # MOVED
