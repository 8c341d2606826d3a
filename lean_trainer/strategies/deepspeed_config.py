from lean_trainer.strategies.deepspeed.config import ZeroConfig  # noqa: F401  # MOVED
