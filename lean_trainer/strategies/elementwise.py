"""Which optimizers give the same update on a shard of a weight as on the whole."""

from torch import optim

from lean_trainer.errors import UsageError

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)


def require_elementwise(optimizer: optim.Optimizer, strategy: str) -> None:
    if not (isinstance(optimizer, ELEMENTWISE) or getattr(optimizer, "elementwise", False)):
        raise UsageError(
            f"{strategy} shows the optimizer only shards of each weight, which may change the update of "
            f"{type(optimizer).__name__}. Use DDP, or, if it treats each element alone, set `elementwise = True` on it."
        )
