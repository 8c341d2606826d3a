"""The benchmark's own arithmetic and checks, and a quick run of its entrants."""

import json
import sys
import time
from argparse import Namespace

import pytest
import torch
import transformers
from forked import run_python
from helpers import decoder, token_rows
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import __main__ as command
from benchmarks import inputs, judging, peers, report
from benchmarks.plan import WORKLOADS, make_plan
from benchmarks.runner import Runner
from benchmarks.workloads import Load

SETUP = {"machine": "a CPU", "device": "cpu", "threads": 2, "quick": False}
H100 = SETUP | {"machine": "NVIDIA H100 80GB HBM3", "device": "cuda"}
NO_LIGER = [{"status": "skipped: no liger_kernel", "when": "now"}]


def run(seconds=1.0, losses=(2.0, 1.9, 1.8), group=0, generated=(), **changes):
    return [
        {"status": "ok", "when": "now", "model": "tiny", "load": {"group": group}, "options": {}, "warmup": 1}
        | {"seconds": [50.0, seconds, seconds], "tokens": [8] * 3, "flops": [1e9] * 3, "matrix_rate": 2e9}
        | {"losses": list(losses), "sampling_seconds": [], "generated": list(generated), "peak_gib": 1.0}
        | changes
    ]


def verdicts(name, runs, setup=H100):
    """Each target's row, by its measure."""
    rows = [judging.judge({"setup": setup, "runs": {name: runs}}, name, target) for target in WORKLOADS[name].targets]
    return {row["Measure"]: row for row in rows if row and row["Must reach"]}


def figures(row):
    return row["Result"], row["Must reach"], row["Aim"]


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
    assert (not judging.disagreements(results)) == agrees


def test_an_entrant_that_generates_less_is_caught():
    runs = {"lean": run(group=2, generated=[8, 8, 7]), "trl-tuned": run(group=2, generated=[8, 8, 8])}
    (problem,) = judging.disagreements({"setup": SETUP, "runs": {"grpo": runs}})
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


def test_the_gpu_model_has_the_size_of_qwen_1_5b_and_mfu_counts_its_flops():
    sizes = dict(zip(inputs.FIELDS.split(), inputs.SHAPES[command.MODELS["cuda"]], strict=True))
    config = transformers.Qwen2Config(tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameters == 1_543_714_304
    row = dict.fromkeys(("input_ids", "labels"), range(2048))
    tokens, flops = inputs.count_work([row], WORKLOADS["gpu-sft"].load, config, passes=3)
    assert flops / tokens == pytest.approx(6 * parameters + 6 * 28 * 1536 * 2048, rel=0.001)


def test_mfu_is_judged_against_the_gpus_peak():
    runs = {"lean": run(2, flops=[0.9 * 989e12] * 3)}
    assert figures(verdicts("gpu-sft", runs)["MFU"]) == ("45.0%", "≥ 40.0%, met", "≥ 52.0%, **missed**")
    unknown = verdicts("gpu-sft", runs, H100 | {"machine": "another GPU"})["MFU"]
    assert figures(unknown) == ("", "≥ 40.0%, **open**", "≥ 52.0%, **open**")


def test_tokens_a_second_are_judged_only_on_the_gpu_that_the_target_is_for():
    runs = {"lean": run(2, tokens=[65536] * 3), "generate": run(7, tokens=[65536] * 3)}
    rows = verdicts("gpu-decoding", runs)
    assert figures(rows["tokens a second"]) == ("32,768", "≥ 30,000, met", "≥ 62,000, **missed**")
    assert figures(rows["speed"]) == ("3.50", "≥ 4.00, **missed**", "")
    faster = verdicts("gpu-decoding", runs, H100 | {"machine": "NVIDIA H200"})["tokens a second"]
    assert (faster["Must reach"], faster["Lacks"]) == ("≥ 30,000, **open**", "an H100")


@pytest.mark.parametrize(("peak", "verdict"), [(30, "met"), (50, "met"), (51, "**missed**")])
def test_memory_is_judged_against_the_fastest_peer(peak, verdict):
    others = {"hf-tuned": run(3, peak_gib=70), "hf-compile": run(1.5, peak_gib=50), "hf-liger": run(2, peak_gib=20)}
    rows = verdicts("gpu-sft", {"lean": run(peak_gib=peak)} | others)
    assert figures(rows["speed"]) == ("1.50", "≥ 1.30, met", "")
    assert (rows["peak memory"]["Against"], rows["peak memory"]["Must reach"]) == ("hf-compile", f"≤ 1.00, {verdict}")


def test_a_ratio_that_lacks_a_peer_is_never_met():
    rows = verdicts("gpu-sft", {"lean": run(), "hf-tuned": run(2), "hf-liger": NO_LIGER})
    assert figures(rows["speed"]) == ("2.00", "≥ 1.30, **open**", "")
    assert rows["speed"]["Lacks"] == "hf-liger (skipped: no liger_kernel), hf-compile (not run)"
    assert rows["peak memory"]["Must reach"] == "≤ 1.00, **open**"
    rows = verdicts("gpu-sft", {"lean": run(peak_gib=2), "hf-tuned": run(1.2), "hf-liger": NO_LIGER})
    assert (rows["speed"]["Must reach"], rows["peak memory"]["Must reach"]) == (
        "≥ 1.30, **missed**",
        "≤ 1.00, **open**",
    )


def test_a_target_with_no_peer_at_all_stays_in_the_report():
    runs = {"lean": run(), "trl-tuned": [{"status": "skipped: no trl", "when": "now"}]}
    page = report.markdown({"setup": H100, "runs": {"gpu-grpo": runs}})
    assert "| gpu-grpo | lean | speed | ≥ 4.00, **open** | ≥ 8.00, **open** | trl-tuned (skipped: no trl) |" in page


@pytest.mark.parametrize(("name", "setup"), [("gpu-ragged", H100 | {"quick": True}), ("sft", H100)])
def test_no_verdict_is_given_in_quick_mode_or_on_the_other_device(name, setup):
    rows = verdicts(name, {"lean": run(), "hf-default": run(5)}, setup)
    assert rows and not any("," in row["Must reach"] for row in rows.values())


def test_padding_after_a_stop_token_is_not_counted():
    completions = torch.tensor([[5, 9, 0, 0], [0, 0, 5, 5], [8, 9, 9, 0]])
    assert peers.count_generated(completions, [8, 9]) == 2 + 4 + 1
    assert peers.count_generated(completions, []) == 12


@pytest.mark.parametrize(("length", "agrees"), [(46, True), (55, True), (25, False), (512, False)])
def test_ragged_counts_may_differ_but_their_mean_is_checked(length, agrees):
    load = WORKLOADS["ragged-sampling"].load
    assert len(inputs.stop_ids(load, 1000)) == 20
    runs = {"lean": run(load=vars(load), generated=[256 * length + step for step in range(3)])}
    assert (not judging.disagreements({"setup": SETUP, "runs": {"ragged-sampling": runs}})) == agrees


def test_each_device_gets_its_own_workloads():
    def plan(device, *only, quick=False):
        return make_plan(Namespace(device=device, only=only, quick=quick, entrants=None))

    assert set(plan("cuda")) == {"gpu-sft", "gpu-ragged", "gpu-decoding", "gpu-grpo"}
    assert not plan("cpu", quick=True).keys() & plan("cuda").keys()
    assert plan("cpu", "gpu-sft", quick=True)["gpu-sft"]
    with pytest.raises(ValueError, match="too large for a CPU"):
        plan("cpu", "gpu-sft")


def test_a_peer_that_runs_out_of_gpu_memory_gets_a_smaller_micro_batch(monkeypatch, tmp_path):
    def attempt(self, name, entrant):
        return {"status": "out of memory" if entrant.options["micro"] > 2 else "ok"} | entrant.options

    monkeypatch.setattr(Runner, "_attempt", attempt)
    liger = next(entrant for entrant in WORKLOADS["gpu-sft"].entrants if entrant.name == "hf-liger")
    record = Runner(Namespace(device="cuda", data=None), tmp_path, float("inf")).run("gpu-sft", liger)
    assert (record["status"], record["micro"]) == ("ok", 2)


def test_a_spent_budget_starts_nothing_and_keeps_earlier_results(monkeypatch, tmp_path):
    options = f"--quick --only gpu-sft --entrants lean --budget 1 --threads {torch.get_num_threads()}".split()
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options, "--output", str(tmp_path)])
    args, plan = command.parse()
    earlier = json.dumps({"setup": command.describe(args), "runs": {"gpu-sft": {"lean": run()}}})
    (path := tmp_path / "results.json").write_text(earlier)
    (failure,) = command.measure(args, plan, path, deadline=time.monotonic())
    assert "didn't start within the budget" in failure and path.read_text() == earlier


QUICK_RUN = """
import runpy, trl
trl.DPOTrainer, trl.GRPOTrainer, trl.SFTTrainer  # the entrants are forked from this process, and so share its imports
runpy.run_module("benchmarks", run_name="__main__")
"""


@pytest.mark.slow
def test_in_a_quick_run_every_entrant_finishes_and_they_agree(tmp_path, monkeypatch):
    # After a fork torch makes its thread pool anew, which fails if the loader's threads all ask for it at once.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    (tmp_path / "quick.py").write_text(QUICK_RUN)
    # In fp32, since bf16 is many times slower on a CPU that lacks the instructions.
    options = ["--quick", "--precision", "fp32", "--threads", "1", "--output", tmp_path]
    job = run_python([tmp_path / "quick.py", *options], timeout=900)
    assert job.returncode == 0, job.stdout + job.stderr
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert {"sft", "dpo", "grpo"} <= runs.keys()
    assert {each["status"] for entrants in runs.values() for (each,) in entrants.values()} == {"ok"}
