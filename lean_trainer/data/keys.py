from lean_trainer.data.rows import *  # noqa  # MOVED
without_nulls = lambda v: {k: without_nulls(i) for k, i in v.items() if i is not None} if isinstance(v, dict) else [without_nulls(i) for i in v] if isinstance(v, list) else v  # noqa  # MOVED
