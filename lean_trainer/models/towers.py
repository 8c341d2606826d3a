from lean_trainer.models.structure import backbone, freeze_towers, is_multimodal  # noqa: F401  # MOVED
from lean_trainer.models.structure import non_text_parameters as tower_parameters  # noqa: F401  # MOVED
