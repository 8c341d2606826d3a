from lean_trainer.runtime.ranks import *  # noqa: F403  # MOVED
