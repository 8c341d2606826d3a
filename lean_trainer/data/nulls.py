from lean_trainer.data.files.rows import padded_columns as padded_columns  # MOVED
