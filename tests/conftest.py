import os
import tempfile

# Before anything imports torch or datasets. Several ranks share few cores, and they meet on loopback only.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name
