from lean_trainer.cli.recipe_files import parse_flags as parse  # noqa: F401  # MOVED
