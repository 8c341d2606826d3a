from lean_trainer.data.files.cache import Tables as Tables  # MOVED
from lean_trainer.data.files.cache import cached_rows as cached_rows  # MOVED
from lean_trainer.data.files.cache import cached_tables as cached_tables  # MOVED
from lean_trainer.data.files.cache import use_exact_json as use_exact_json  # MOVED
