from lean_trainer.models.structure import held_types  # noqa: F401  # MOVED
