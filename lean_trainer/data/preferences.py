from lean_trainer.data.rows import SIDES  # noqa  # MOVED
from lean_trainer.data.tokenize import PreferenceEncoder  # noqa  # MOVED
