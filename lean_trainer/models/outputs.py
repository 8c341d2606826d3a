from importlib import import_module  # MOVED

from lean_trainer.models.structure import IGNORE  # noqa: F401  # MOVED

__getattr__ = lambda name: getattr(import_module("lean_trainer.objectives.base"), {"Request": "OutputSpec"}.get(name, name)) if name in ("Request", "WithRouterLoss") else object.__getattribute__(object(), name)  # noqa  # fmt: skip  # MOVED
