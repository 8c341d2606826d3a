"""Rows to micro-batches to a summed loss."""

from lean_trainer.objectives.causal_lm import CausalLM
from lean_trainer.objectives.model_loss import ModelLoss
from lean_trainer.objectives.rows import Tokens

__all__ = ["CausalLM", "ModelLoss", "Tokens"]
