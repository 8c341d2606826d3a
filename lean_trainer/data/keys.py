from lean_trainer.data.rows import *  # noqa  # MOVED
