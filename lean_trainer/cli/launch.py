"""Starts ranks on this machine through torchrun."""

import subprocess
import sys


def launch(arguments: list[str], ranks: int, max_restarts: int) -> int:
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--max-restarts={max_restarts}",
    ]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.call([*torchrun, *loopback, "-m", "lean_trainer.cli", *arguments])
