from lean_trainer.data.chat.continuation import *  # noqa  # MOVED
