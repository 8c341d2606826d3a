from lean_trainer.data.files.rows import cleaned, row_name, short_row_name  # noqa  # MOVED
sourced = lambda data, number, row: cleaned(row, ())  # noqa  # MOVED
