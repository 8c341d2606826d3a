from lean_trainer.objectives.rows import Tokens  # noqa: F401  # MOVED
