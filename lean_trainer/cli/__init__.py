"""The `lean-train` command."""

from lean_trainer.cli.command import main

__all__ = ["main"]
