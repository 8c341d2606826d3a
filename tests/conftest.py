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


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_garbage():
    """A full collection would otherwise walk all that torch and transformers have imported, for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _shortcuts(request):
    with nullcontext() if request.path.name == "test_report.py" else shortcuts():
        yield
