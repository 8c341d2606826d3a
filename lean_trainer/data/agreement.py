from lean_trainer.data.loader import ReadFailedElsewhere as ReadFailedElsewhere  # MOVED
