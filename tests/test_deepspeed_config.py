"""Reading users' DeepSpeed configs. No engine starts here."""

import copy
import json

import pytest
import torch

from lean_trainer import TrainConfig, UsageError
from lean_trainer.strategies.deepspeed.config import ZeroConfig
from lean_trainer.strategies.optimizers import CombinedOptimizer
from lean_trainer.trainer.optim import learning_rate

AUTO = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}
    | {"stage3_param_persistence_threshold": "auto", "stage3_max_live_parameters": "auto"},
    **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
}
EXPLICIT = {
    "bf16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 9}},
    **{"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0},
}


class TwoRanks:
    """As much of a strategy as `TrainConfig.filled` needs."""

    device = torch.device("cpu")

    def __init__(self, source, stage=None, tp=None):
        self.config = ZeroConfig(source, stage=stage, tp=tp)

    def fill(self, settings):
        return self.config.fill(settings, 2)


def filled(source, **settings):
    strategy = TwoRanks(source)
    config = TrainConfig(**settings).filled(strategy)
    assert config.filled(strategy) == config
    return config


def test_the_config_fills_what_the_user_left_unset():
    before = copy.deepcopy(EXPLICIT)
    config = filled(EXPLICIT)
    assert (config.optim, config.lr, config.betas, config.eps) == ("adamw", 3e-4, (0.8, 0.9), 1e-6)
    assert (config.weight_decay, config.max_grad_norm, config.precision) == (0.1, 0, "bf16")
    assert (config.batch_size, config.micro_batch_size, config.max_steps, config.warmup) == (12, 2, 9, 3)
    assert before == EXPLICIT


def test_auto_leaves_the_users_values():
    settings = {"lr": 0.5, "batch_size": 6, "max_grad_norm": 0.1, "max_steps": 7, "warmup_shape": "linear"}
    config = filled(AUTO, precision="bf16", **settings)
    assert {name: getattr(config, name) for name in settings} == settings
    assert (config.precision, config.schedule) == ("bf16", "linear")


def test_micro_batches_are_only_a_bound():
    assert filled(EXPLICIT, micro_batch_size=5).micro_batch_size == 5
    assert filled({"train_batch_size": 20, "gradient_accumulation_steps": 4}).micro_batch_size == 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"lr": 1e-3}, r"lr=0.001 contradicts 0.0003 from optimizer.params.lr"),
        ({"batch_size": 8}, "batch_size=8 contradicts 12 from train_micro_batch_size_per_gpu x"),
        ({"max_grad_norm": 1.0}, "max_grad_norm=1.0 contradicts 0.0 from gradient_clipping"),
        ({"precision": "fp32"}, "precision='fp32' contradicts 'bf16' from bf16.enabled"),
        ({"max_steps": 20}, 'max_steps=20 contradicts 9 from .*total_num_steps.*where its schedule ends.*"auto"'),
        ({"schedule": "cosine"}, "schedule='cosine' contradicts 'linear' from scheduler.type"),
    ],
)
def test_two_values_that_differ_are_both_named(setting, message):
    with pytest.raises(UsageError, match=message):
        filled(EXPLICIT, **setting)


def test_a_precision_that_is_switched_off_is_a_conflict():
    with pytest.raises(UsageError, match=r"precision='bf16' contradicts bf16\.enabled: false"):
        filled({"bfloat16": {"enabled": False}}, precision="bf16")


def test_stage_and_tp():
    assert [TwoRanks(source).config.stage for source in (None, AUTO, EXPLICIT)] == [2, 3, 0]
    assert TwoRanks({"zero_optimization": {"stage": "auto"}}, stage=1).config.stage == 1
    assert TwoRanks({"tensor_parallel": {"autotp_size": 0}}).config.tp == 1
    with pytest.raises(UsageError, match="stage=2 contradicts the stage of 3"):
        TwoRanks(AUTO, stage=2)
    with pytest.raises(UsageError, match="tp=4 contradicts the tp of 2"):
        TwoRanks({"tensor_parallel": {"autotp_size": 2}}, tp=4)


@pytest.mark.parametrize("shape", [{}, {"warmup_type": "linear"}])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 2.0}),
        ("WarmupDecayLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 2.0, "total_num_steps": 12}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2, "total_num_steps": 12}),
    ],
)
def test_rates_equal_deepspeeds_own(kind, options, shape):
    from deepspeed.runtime import lr_schedules

    options = options | shape | {"warmup_num_steps": 4}
    config = filled(
        {"optimizer": {"type": "SGD", "params": {"lr": 3.0}}, "scheduler": {"type": kind, "params": options}}
    )
    scheduler = getattr(lr_schedules, kind)(torch.optim.SGD([torch.zeros(1)], lr=3.0), **options)
    for update in range(12):
        scheduler.step(update - (kind == "WarmupCosineLR" and update >= 5))  # its decay runs one step ahead
        if (kind, update) != ("WarmupCosineLR", 4):
            assert learning_rate(config, config.lr, update, 12) == pytest.approx(scheduler.get_last_lr()[0])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, "asks for Lamb.*optimizer="),
        ({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, "SGD with momentum"),
        ({"optimizer": {"type": "AdamW", "params": {"maximize": True}}}, "AdamW with maximize"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle.*Use WarmupLR"),
        ({"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0.1}}}, "cos_min_ratio.*Set lr"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param to 'nvme'"),
        ({"zero_optimization": {"stage": 4}}, "0, 1, 2 or 3"),
        ({"zero_optimization": {"stage": "${stage},"}}, "zero_optimization.stage must be a whole number"),
        ({"gradient_clipping": "1.0"}, "gradient_clipping must be a number"),
        ({"bf16": {"enabled": "false"}}, "bf16.enabled must be true or false"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both bf16 and fp16"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(UsageError, match=message):
        filled(source)


def test_the_callers_optimizer_must_agree():
    config, parameters = TwoRanks(EXPLICIT).config, [torch.zeros(1)]
    stated = {"lr": 3e-4, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
    config.require_agreement(torch.optim.AdamW(parameters, **stated))
    with pytest.raises(UsageError, match=r"\(eps=1e-08\) contradicts 1e-06 from optimizer.params.eps"):
        config.require_agreement(torch.optim.AdamW(parameters, **stated | {"eps": 1e-8}))
    for kind, options in ((torch.optim.Adam, stated), (torch.optim.SGD, {})):
        with pytest.raises(UsageError, match=rf"\({kind.__name__}\) contradicts 'adamw' from optimizer.type"):
            config.require_agreement(kind(parameters, **options))


def test_several_optimizers_must_each_be_of_the_files_kind():
    config = TwoRanks({"optimizer": {"type": "AdamW"}}).config

    def combined(*kinds):
        return CombinedOptimizer([kind([torch.zeros(1)]) for kind in kinds], lambda each: each.step())

    config.require_agreement(combined(torch.optim.AdamW, torch.optim.AdamW))
    with pytest.raises(UsageError, match=r"\(AdamW\+SGD\) contradicts 'adamw'"):
        config.require_agreement(combined(torch.optim.AdamW, torch.optim.SGD))


def test_sizes_come_from_the_widest_half():
    zero = TwoRanks(AUTO).config.zero_section([(1000, 16), (64, 16), (16,), (1000, 48), (192, 48), ()])
    automatic = {"reduce_bucket_size": 2304, "prefetch_bucket_size": 2073, "param_persistence_threshold": 480}
    assert zero == automatic | {"sub_group_size": 5 * 10**6}


@pytest.mark.parametrize(("rows", "bucket"), [(1, 1000), (10**4, 5 * 10**6), (16 * 10**4, 10**7), (10**7, 5 * 10**8)])
def test_an_unstated_bucket_is_a_small_part_of_the_model(rows, bucket):
    zero = TwoRanks({"zero_optimization": {"stage": 3}}).config.zero_section([(rows, 1000)])
    assert zero == {"reduce_bucket_size": bucket, "sub_group_size": max(bucket, 5 * 10**6)}


def test_one_warning_names_the_keys_with_no_effect(caplog):
    extra = {"_comment": "", "wall_clock_breakdown": False, "wandb": {"enabled": True}, "gradient_cliping": 1}
    zero = {"stage": 1, "overlap_comm": True, "cpu_offload": True, "offload_param": {"device": "cpu"}}
    strategy = TwoRanks(AUTO | extra | {"zero_optimization": zero})
    TrainConfig().filled(strategy)
    for _ in range(2):
        strategy.config.warn_once(fp16=False)
    assert caplog.messages == [
        "These keys of the DeepSpeed config have no effect: zero_optimization.overlap_comm, "
        "zero_optimization.offload_param.device, wandb.enabled, gradient_cliping."
    ]
    assert strategy.config.zero == {"offload_optimizer": {"device": "cpu", "pin_memory": True}}


def test_a_bare_learner_is_told_that_it_has_no_schedule(caplog):
    strategy = TwoRanks(EXPLICIT)
    asked = dict.fromkeys(("precision", "max_grad_norm", "micro_batch_size"))
    assert strategy.fill(asked) == {"precision": "bf16", "max_grad_norm": 0, "micro_batch_size": 2}
    strategy.config.warn_once(fp16=False)
    assert "scheduler.type" in caplog.text


def test_a_file_may_have_comments_and_come_from_windows(tmp_path):
    text = json.dumps(EXPLICIT, indent=1).replace("{", "{ // a note", 1).replace("\n", "\r\n")
    (tmp_path / "zero.json").write_bytes(text.encode("utf-8-sig"))
    assert filled(tmp_path / "zero.json") == filled(EXPLICIT)


@pytest.mark.parametrize("text", [None, "", "[1]", '{"bf16": {', '{"gradient_clipping": 1, "gradient_clipping": 2}'])
def test_a_bad_file_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "zero.json").write_text(text)
    with pytest.raises(UsageError, match=r"zero\.json"):
        filled(str(tmp_path / "zero.json"))
