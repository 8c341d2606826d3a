from lean_trainer.data.chat.replies import ChatContinuation, plain_continuation  # noqa: F401  # MOVED
