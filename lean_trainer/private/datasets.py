from lean_trainer.runtime.private import *  # noqa: F403  # MOVED
