"""What the environment says of this process. The launcher uses it too, so it doesn't import torch."""

import os
import sys

from lean_trainer.errors import UsageError

# Left to themselves, gloo and NCCL listen on the machine's network address.
ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
# What srun and mpirun set, each with its largest value for a lone process. SLURM_NTASKS isn't here, since the one
# process of a batch script has it too.
TASK_VARIABLES = {"SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "OMPI_COMM_WORLD_SIZE": 1, "PMI_SIZE": 1}


def require_no_copies() -> None:
    """Refuse to be one of several processes that were started without a RANK each, and so would never meet."""
    if "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return
    for name, alone in TASK_VARIABLES.items():
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > alone:
            raise UsageError(
                f"srun or mpirun started several copies of this command ({name}={value}), and each would "
                "train alone. Start one task per node, with --nproc on one node or torchrun on several. "
                "If they are meant as separate runs, set WORLD_SIZE=1."
            )


def require_supported_system() -> None:
    if sys.platform == "win32":
        raise UsageError("lean_trainer runs on Linux, and on macOS's CPU. On Windows, use WSL 2.")
