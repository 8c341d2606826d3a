from lean_trainer.data.dataset import hash_rows, is_arrow, iter_rows, row_at, rows_at  # noqa: F401, I001  # MOVED
from lean_trainer.data.dataset import ORIGIN, SourcedRow, hash_contents, row_name, short_row_name  # noqa: F401  # MOVED
