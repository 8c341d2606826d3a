from lean_trainer.recipes.flags import DecoderFlags  # MOVED
from lean_trainer.recipes.helpers import with_lora  # MOVED

DecoderFlags.adapted = with_lora  # type: ignore[attr-defined]  # MOVED
