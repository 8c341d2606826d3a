"""What a run shows and records: the progress bar, metrics.jsonl, curves.png and trackers."""

from lean_trainer.report.reporter import Reporter

__all__ = ["Reporter"]
