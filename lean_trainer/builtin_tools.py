from lean_trainer.builtin.calculator import *  # noqa: F403  # MOVED
