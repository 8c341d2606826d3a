"""Dynamic loss scaling for fp16."""

from dataclasses import dataclass

GROWTH_INTERVAL = 2000
MINIMUM = 1.0


@dataclass(frozen=True)
class LossScale:
    value: float = 2.0**16
    good_steps: int = 0

    def after(self, *, finite: bool) -> "LossScale":
        if not finite:
            return LossScale(max(self.value / 2, MINIMUM))
        if self.good_steps + 1 >= GROWTH_INTERVAL:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.good_steps + 1)
