"""From a row to a chat (`shapes`, `messages`), its text (`template`, `renderer`) and targets (`replies`, `targets`)."""

from lean_trainer.data.chat.renderer import encode_chat, renderer_of  # noqa  # MOVED

prompt_parts = lambda tokenizer: (renderer_of(tokenizer).template, None)  # noqa  # MOVED
