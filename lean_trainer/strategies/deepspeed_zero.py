from lean_trainer.strategies.base import Strategy


class DeepSpeedZeRO(Strategy):
    pass
