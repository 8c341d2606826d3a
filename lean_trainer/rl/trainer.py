"""Constructors that put an RL algorithm and its defaults into a `Trainer`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lean_trainer.errors import UsageError
from lean_trainer.models import is_decoder
from lean_trainer.models.loading import text_tokenizer
from lean_trainer.rl.config import DPOConfig
from lean_trainer.rl.dpo import DPO
from lean_trainer.rl.reference import Reference
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory
from lean_trainer.trainer.loop import Callback, Trainer


class DPOTrainer(Trainer):
    """Rows are preference pairs, or what `lean_trainer.data.tokenize_preferences` makes of them.

    The reference is `model` as it is passed in. Checkpoints keep it.
    """

    config: DPOConfig

    def __init__(
        self,
        model: nn.Module,
        config: DPOConfig,
        *,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        strategy: Strategy | None = None,
        optimizer: OptimizerFactory | None = None,
        callbacks: Sequence[Callback] = (),
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        if not is_decoder(model):
            raise UsageError(f"DPO needs a transformers decoder, and {type(model).__name__} is not one.")
        strategy = strategy or SingleDevice()
        config = config.filled(strategy)
        reference = Reference(model, config, strategy)
        dpo = DPO(
            config, tokenizer=text_tokenizer(tokenizer), reference=reference, template_arguments=template_arguments
        )
        super().__init__(
            model,
            config,
            algorithm=dpo,
            train_data=train_data,
            eval_data=eval_data,
            strategy=strategy,
            tokenizer=tokenizer,
            optimizer=optimizer,
            callbacks=callbacks,
        )
        self.reference = reference.frozen
