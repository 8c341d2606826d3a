from lean_trainer.data.files.rows import map_stream as map_stream  # MOVED
from lean_trainer.data.files.rows import numbered as numbered  # MOVED
from lean_trainer.data.files.rows import reading as reading  # MOVED
