"""Rows from files, the tokens and targets made of them, and the order in which they are served."""

from lean_trainer.data.chat.renderer import encode_prompt
from lean_trainer.data.encoding import Tokenized, text_blocks
from lean_trainer.data.files.read import read_rows
from lean_trainer.data.files.splits import load_splits
from lean_trainer.data.prompts import prompt_rows
from lean_trainer.data.tokenize import show_row, tokenize_pairs, tokenize_preferences, tokenize_rows

__all__ = [
    "Tokenized",
    "encode_prompt",
    "load_splits",
    "prompt_rows",
    "read_rows",
    "show_row",
    "text_blocks",
    "tokenize_pairs",
    "tokenize_preferences",
    "tokenize_rows",
]
