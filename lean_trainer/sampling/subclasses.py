from lean_trainer.sampling.protocol import send_named_weights  # noqa: F401  # MOVED
