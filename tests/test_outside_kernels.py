"""Kernels that transformers takes from other packages, or from the Hub."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import decoder
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from lean_trainer import Learner, SingleDevice, load_model


def test_the_probe_calls_no_kernel_that_needs_a_gpu(monkeypatch):
    def needs_a_gpu(*args, **kwargs):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    name, plain = "chunk_gated_delta_rule", modeling_qwen3_5.torch_chunk_gated_delta_rule
    package = SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=SimpleNamespace(**{name: needs_a_gpu})))
    monkeypatch.setitem(sys.modules, "fla", package)
    # As in transformers 5.17, which doesn't look at the device.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    prefer_fla = hub_kernels.use_kernel_func_from_hub_with_fallback(name, "fla")
    monkeypatch.setattr(modeling_qwen3_5, f"torch_{name}", prefer_fla(lambda *args, **kwargs: plain(*args, **kwargs)))
    model = decoder("qwen3_5_text")
    Learner(model)
    with pytest.raises(ValueError, match="Triton"):  # afterwards the model has its fast kernels again
        model(torch.tensor([[2, 3]]))


def test_a_loaded_model_gets_no_kernels_from_the_hub(tmp_path):
    decoder().save_pretrained(tmp_path)
    assert not load_model(tmp_path, strategy=SingleDevice()).use_kernels
    assert not Learner(type(decoder()).from_pretrained(tmp_path)).model.use_kernels
