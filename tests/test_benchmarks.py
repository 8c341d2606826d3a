"""The benchmark's own arithmetic and checks. `python -m benchmarks --quick` runs the entrants."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import decoder, token_rows
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks import inputs, report
from benchmarks.workloads import Load

SETUP = {"machine": "a CPU", "device": "cpu", "threads": 2, "quick": False}


def run(seconds=1.0, losses=(2.0, 1.9, 1.8), group=0, generated=()):
    return [
        {"status": "ok", "when": "now", "model": "tiny", "load": {"group": group}, "options": {}, "warmup": 1}
        | {"seconds": [50.0, seconds, seconds], "tokens": [8] * 3, "flops": [1e9] * 3, "matrix_rate": 2e9}
        | {"losses": list(losses), "sampling_seconds": [], "generated": list(generated), "peak_gib": 1.0}
    ]


def test_ratios_leave_warm_up_out_and_take_the_fastest_peer_that_finished():
    crashed = [{"status": "out of memory", "when": "now"}]
    runs = {"lean": run(), "hf-default": run(2), "hf-tuned": run(1.5), "trl-tuned": run(1.1), "hf-compile": crashed}
    page = report.markdown({"setup": SETUP, "runs": {"sft": runs}})
    assert "| sft | lean | hf-default | speed | 2.00 | ≥ 1.40, met | ≥ 2.50, **missed** |" in page
    assert "| sft | lean | trl-tuned | speed | 1.10 | ≥ 1.25, **missed** |" in page
    assert "out of memory" in page


@pytest.mark.parametrize(
    ("peer", "losses", "agrees"),
    [
        ("hf-default", (2.001, 1.9, 1.8), True),
        ("hf-default", (2.0, 1.9, 1.9), False),
        ("hf-default", (2.0, float("nan"), 1.8), False),
        ("hf-tuned", (2.0, 1.5, 2.1), True),  # after warm-up its steps have other rows
        ("hf-tuned", (2.1, 1.9, 1.8), False),
    ],
)
def test_losses_must_agree(peer, losses, agrees):
    results = {"setup": SETUP, "runs": {"sft": {"lean": run(), peer: run(losses=losses)}}}
    assert (not report.disagreements(results)) == agrees


def test_an_entrant_that_generates_less_is_caught():
    runs = {"lean": run(group=2, generated=[8, 8, 7]), "trl-tuned": run(group=2, generated=[8, 8, 8])}
    (problem,) = report.disagreements({"setup": SETUP, "runs": {"grpo": runs}})
    assert problem.startswith("grpo: lean")


def test_grouping_by_length_keeps_the_rows_and_the_batch_size():
    rows = token_rows(24)
    steps = inputs.group_by_length([rows[:8], rows[8:16], rows[16:]], 4)
    assert list(map(len, steps)) == [8, 8, 8]
    assert sorted(id(row) for step in steps for row in step) == sorted(map(id, rows))


def test_the_flop_count_is_near_torchs_and_counts_a_prefix_once():
    model, ids = decoder("llama"), list(range(2, 10))
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([ids])).logits.sum().backward()
    row = {"input_ids": ids, "labels": ids}
    tokens, flops = inputs.count_work([row], Load(rows=1), model.config, passes=3)
    assert tokens == 8 and flops == pytest.approx(counter.get_total_flops(), rel=0.05)
    assert inputs.count_work([row, row], Load(rows=2), model.config, passes=3)[1] < 1.3 * flops
