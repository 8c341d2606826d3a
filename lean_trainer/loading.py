from lean_trainer.models.loading import Name, load_config, load_model, load_tokenizer  # noqa: F401  # MOVED

__all__ = ["load_config", "load_model", "load_tokenizer"]  # MOVED
