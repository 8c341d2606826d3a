from lean_trainer.data.loader import read_ahead as read_ahead  # MOVED
