"""Runs a function on real ranks. A fork server holds the imports, so a rank starts in a fraction of a second."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

# Python 3.11's fork server ignores sys.path, and skips a preload that it can't find.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preload"])


def _rank(function, arguments, rank, size, folder):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    try:
        if size > 1:
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        else:
            del os.environ["RANK"]
        outcome = ("returned", function(*arguments))
    except BaseException:
        outcome = ("raised", traceback.format_exc())
    Path(folder, f"{rank}.partial").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.partial").rename(Path(folder, f"{rank}.done"))
    time.sleep(600)  # leaving would break a collective that a slower rank is still in


def run_ranks(size, function, *arguments, deadline=180):
    """Each rank's return value. `function` must be importable. One rank's exception, or a hang, fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [CONTEXT.Process(target=_rank, args=(function, arguments, r, size, folder)) for r in range(size)]
        for process in processes:
            process.start()
        results, end = {}, time.monotonic() + deadline
        try:
            while len(results) < size:
                assert time.monotonic() < end, f"only ranks {sorted(results)} of {size} ended within {deadline} s"
                for rank, process in enumerate(processes):
                    if rank not in results and (done := Path(folder, f"{rank}.done")).exists():
                        kind, results[rank] = pickle.loads(done.read_bytes())
                        assert kind == "returned", f"rank {rank} raised:\n{results[rank]}"
                    assert process.is_alive(), f"rank {rank} died with status {process.exitcode}"
                time.sleep(0.02)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [results[rank] for rank in range(size)]
