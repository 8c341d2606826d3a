"""The user's optimizers: building them, several as one, and fp16's loss scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from lean_trainer.errors import UsageError

OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], Optimizer | Sequence[Optimizer]]
# These give the same update on a shard of a weight as on the whole.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
GROWTH_INTERVAL = 2000
MINIMUM_SCALE = 1.0


class CombinedOptimizer(Optimizer):
    """Several optimizers as one. Its `param_groups` are their own dicts, so a rate that is set here reaches them."""

    def __init__(self, optimizers: Sequence[Optimizer], update: Callable[[Optimizer], None]) -> None:
        super().__init__([{"params": []}], {})
        self.optimizers, self._update = list(optimizers), update
        self._link()

    def _link(self) -> None:
        """A step may add state, and loading replaces both the state and the groups."""
        self.param_groups = [group for each in self.optimizers for group in each.param_groups]
        for each in self.optimizers:
            self.state.update(each.state)

    def step(self) -> None:  # type: ignore[override]
        for each in self.optimizers:
            self._update(each)
        self._link()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state.clear()
        groups = iter(state_dict["param_groups"])
        for each in self.optimizers:
            own = list(islice(groups, len(each.param_groups)))
            numbers = {number for group in own for number in group["params"]}
            state = {number: entry for number, entry in state_dict["state"].items() if number in numbers}
            each.load_state_dict({"state": state, "param_groups": own})
        self._link()


def build_optimizer(
    factory: OptimizerFactory, parameters: dict[str, nn.Parameter], update: Callable[[Optimizer], None]
) -> Optimizer:
    """What the factory makes, as one optimizer. If it makes several, `update` steps each of them."""
    made = factory(list(parameters.items()))
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise UsageError(f"The optimizer factory must return an optimizer, or a list of them, and returned {made!r}.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
    owners: dict[Tensor, Optimizer] = {}
    for each in optimizers:
        for parameter in (p for group in each.param_groups for p in group["params"] if p.requires_grad):
            if parameter not in names:
                raise UsageError(
                    f"{optimizer_name(each)} holds a parameter that its factory wasn't given, and that can't be "
                    "trained or saved. Build it from the factory's argument, and keep every parameter in the model."
                )
            if (owner := owners.setdefault(parameter, each)) is not each:
                raise UsageError(
                    f"{names[parameter]} is in both {optimizer_name(owner)} and {optimizer_name(each)}. Give it to one."
                )
    return optimizers[0] if len(optimizers) == 1 else CombinedOptimizer(optimizers, update)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def optimizer_name(optimizer: Optimizer) -> str:
    """Its class, or several, as in "AdamW+Muon"."""
    return "+".join(sorted(type(each).__name__ for each in parts_of(optimizer)))


def relative_rates(optimizer: Optimizer) -> list[float]:
    """Each group's learning rate, as a share of the highest."""
    rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
    highest = max(rates)
    return [rate / highest if highest else 1.0 for rate in rates]


def require_elementwise(optimizer: Optimizer, strategy: str, *, gathers_for_muon: bool = False) -> None:
    for each in parts_of(optimizer):
        is_muon = isinstance(each, optim.Muon)
        if not (isinstance(each, ELEMENTWISE) or getattr(each, "elementwise", False) or (is_muon and gathers_for_muon)):
            raise UsageError(
                f"{strategy} shows the optimizer only shards of each weight, which may change the update of "
                f"{type(each).__name__}. Use {'DDP or FSDP2CP' if is_muon else 'DDP'}, or, if it treats each element "
                "alone, set `elementwise = True` on it."
            )


@dataclass(frozen=True)
class LossScale:
    """Halved after an overflow, and doubled after `GROWTH_INTERVAL` steps without one."""

    value: float = 2.0**16
    good_steps: int = 0

    def after(self, *, finite: bool) -> "LossScale":
        if not finite:
            return LossScale(max(self.value / 2, MINIMUM_SCALE))
        if self.good_steps + 1 >= GROWTH_INTERVAL:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.good_steps + 1)
