from lean_trainer.checkpoint.files import *  # noqa: F403  # MOVED
