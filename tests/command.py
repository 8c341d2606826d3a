"""Runs `lean-train` in this process, through its entry point."""

from lean_trainer import TrainingError, UsageError
from lean_trainer.cli import main


def run(arguments):
    """An error that the command would print as one line is raised as itself."""
    try:
        main(arguments)
    except SystemExit as ending:
        if isinstance(error := ending.__context__, UsageError | TrainingError):
            raise error from error.__cause__
        raise
