"""GRPO and DPO: the trainers, and their parts for use in other loops.

One episode of GRPO, from its row to the update:

1. `GRPO.learn` (grpo.py) takes a rollout from the `RolloutQueue` (lag.py), which picks the rows and sends the weights.
2. `Rollouts.play` (rollouts.py) starts an agent (agents.py) for the episode, and the agent calls its `Policy`,
   directly or over HTTP (endpoint.py).
3. The `EpisodeScheduler` (scheduler.py) passes each call to the sampler, and a `Transcript` keeps the tokens.
4. `Rollouts.score` calls the rewards (rewards.py). The queue then gives each group its advantages (episode.py).
5. `to_rows` makes the rows, `forward_backward` runs `total_loss` (losses.py) on them, and the `Trainer` steps.
"""

from lean_trainer.rl.agents import Turn
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.dpo import DPOConfig, DPOTrainer
from lean_trainer.rl.episode import Episode, group_advantages, group_relative, leave_one_out, to_rows
from lean_trainer.rl.grpo import GRPOTrainer
from lean_trainer.rl.losses import cispo_loss, clipped_loss, importance_weights, kl_penalty, ppo_loss, row_mean
from lean_trainer.rl.policy import LimitReached, Policy
from lean_trainer.rl.prompts import prepare_prompts
from lean_trainer.rl.rewards import RewardModel
from lean_trainer.rl.rollouts import Rollouts
from lean_trainer.rl.tools import calculator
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
