from lean_trainer.data.chat.messages import Chat, Message, with_arguments  # noqa  # MOVED
