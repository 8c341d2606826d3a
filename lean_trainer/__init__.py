"""A small PyTorch training loop whose strategies change where the work runs, never what is learned."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


def __getattr__(name: str) -> Any:
    """The names are imported on first use, so that the command can start without torch."""
    if name in __all__:
        for source in ("errors", "strategies", "models.loading", "objectives", "learner", "trainer"):
            if hasattr(module := import_module(f"lean_trainer.{source}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'lean_trainer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
