from lean_trainer.data.files.rows import hash_arrow as hash_arrow  # MOVED
from lean_trainer.data.files.rows import hash_contents as hash_contents  # MOVED
from lean_trainer.data.files.rows import hash_rows as hash_rows  # MOVED
from lean_trainer.data.files.rows import is_arrow as is_arrow  # MOVED
