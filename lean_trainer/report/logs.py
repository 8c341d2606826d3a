from lean_trainer.checkpoint.files import read_records as read_records  # MOVED
