"""GRPO and DPO: the trainers, and their parts for use in other loops."""

from lean_trainer.rl.advantages import group_advantages, group_relative, leave_one_out
from lean_trainer.rl.agents import Turn
from lean_trainer.rl.arithmetic import calculator
from lean_trainer.rl.config import DPOConfig, GRPOConfig
from lean_trainer.rl.episode import Episode, to_rows
from lean_trainer.rl.grpo import GRPOTrainer
from lean_trainer.rl.losses import cispo_loss, clipped_loss, importance_weights, kl_penalty, ppo_loss, row_mean
from lean_trainer.rl.policy import LimitReached, Policy
from lean_trainer.rl.prompts import prepare_prompts
from lean_trainer.rl.reward_model import RewardModel
from lean_trainer.rl.rollouts import Rollouts
from lean_trainer.rl.trainer import DPOTrainer
from lean_trainer.sampling import Completion, LocalSampler, Sampler, SamplingSettings, VLLMSampler

__all__ = [
    "Completion",
    "DPOConfig",
    "DPOTrainer",
    "Episode",
    "GRPOConfig",
    "GRPOTrainer",
    "LimitReached",
    "LocalSampler",
    "Policy",
    "RewardModel",
    "Rollouts",
    "Sampler",
    "SamplingSettings",
    "Turn",
    "VLLMSampler",
    "calculator",
    "cispo_loss",
    "clipped_loss",
    "group_advantages",
    "group_relative",
    "importance_weights",
    "kl_penalty",
    "leave_one_out",
    "ppo_loss",
    "prepare_prompts",
    "row_mean",
    "to_rows",
]
