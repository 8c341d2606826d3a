"""Loading models, and what the other layers need to know of one: its structure, LoRA, and frozen copies."""

from lean_trainer.models.frozen_copy import FrozenCopy
from lean_trainer.models.loading import load_config, load_model, load_tokenizer
from lean_trainer.models.lora import add_lora
from lean_trainer.models.structure import freeze_towers, is_decoder, is_peft, max_positions

__all__ = [
    "FrozenCopy",
    "add_lora",
    "freeze_towers",
    "is_decoder",
    "is_peft",
    "load_config",
    "load_model",
    "load_tokenizer",
    "max_positions",
]
