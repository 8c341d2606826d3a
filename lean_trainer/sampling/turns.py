from lean_trainer.sampling.protocol import GATHERING_SECONDS, Dialogue, Request, converse  # noqa: F401  # MOVED
