from lean_trainer.runtime.user_code import find_in_file, import_file  # noqa: F401  # MOVED
