"""A small PyTorch training loop whose strategies change where the work runs, never what is learned."""

from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.learner import Learner
from lean_trainer.models.loading import load_model, load_tokenizer
from lean_trainer.objectives import CausalLM, ModelLoss
from lean_trainer.strategies import DDP, DP, FSDP2CP, TP, DeepSpeedZeRO, SingleDevice, Strategy
from lean_trainer.trainer import Algorithm, TrainConfig, Trainer

__all__ = [
    "DDP",
    "DP",
    "FSDP2CP",
    "TP",
    "Algorithm",
    "CausalLM",
    "DeepSpeedZeRO",
    "Learner",
    "ModelLoss",
    "SingleDevice",
    "Strategy",
    "TrainConfig",
    "Trainer",
    "TrainingError",
    "UsageError",
    "load_model",
    "load_tokenizer",
]
