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
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name

# A worker takes a whole file at a time. One of these, started last, would leave the other core idle.
LONGEST = ["families", "tools", "contract", "deepspeed", "compile", "dry_run_70b", "recovery", "broken_writes"]
LONGEST += ["peaks", "engine", "strategies", "vllm", "resume", "recipes"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST)


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_garbage():
    """A full collection would otherwise walk all that torch and transformers have imported, for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _shortcuts(request):
    with nullcontext() if request.path.name == "test_report.py" else shortcuts():
        yield
