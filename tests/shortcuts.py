"""Work in other libraries that hundreds of tiny runs would repeat, and that takes longer than their training."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def shortcuts():
    """No test cuts the power, and only the report's own tests look at the chart. Our own code still runs."""
    with (
        mock.patch("os.fsync", os.fstat),
        mock.patch("gc.get_freeze_count", lambda: 1),  # the imports are frozen here, and counting them takes 0.1 s
        mock.patch("matplotlib.figure.Figure.savefig", lambda figure, path, **_: Path(path).write_bytes(b"chart")),
    ):
        yield
