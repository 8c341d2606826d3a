from lean_trainer.data.chat.template import *  # noqa  # MOVED
