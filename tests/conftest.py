import gc
import os
import tempfile
from contextlib import nullcontext

import pytest
from shortcuts import shortcuts

# Before anything imports torch or datasets. Several ranks share few cores, and they meet on loopback only.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or inductor first builds and runs a program for each instruction set
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name

# A worker takes a whole file at a time. Those that wait for timeouts come first, when CI has other steps to run.
FIRST = ["defaults_rl", "failures", "cli_errors", "endpoint"]
# One of these, started last, would leave the other core idle.
FIRST += ["compile", "families", "contract", "deepspeed", "tools", "recovery", "peaks", "broken_writes", "engine"]
FIRST += ["strategies", "vllm", "resume", "recipes", "exceptions", "frozen_base", "benchmarks", "cli", "export"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(FIRST)))


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_garbage():
    """A full collection would otherwise walk all that torch and transformers have imported, for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _shortcuts(request):
    with nullcontext() if request.path.name == "test_report.py" else shortcuts():
        yield
