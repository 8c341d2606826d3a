"""The flags that recipes share. They are plain data: a recipe's `main` reads them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lean_trainer.checkpoint.run import BEST, FINAL, METRICS
from lean_trainer.errors import UsageError
from lean_trainer.rl import GRPOConfig
from lean_trainer.trainer import TrainConfig

__all__ = ["DecoderFlags", "GRPOFlags", "RecipeFlags"]


@dataclass(kw_only=True)
class RecipeFlags(TrainConfig):
    """A model and its data."""

    output_dir: str | None = None
    """Where metrics, checkpoints and the final model go. Running again on it resumes. Unset: a folder under runs/."""
    model: str | None = None
    """A Hub id or a folder. Unset: a built-in toy model, from random weights."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    data: str | tuple[str, ...] | None = None
    """One or more files, quoted globs or Hub datasets (name:config:split). Unset: the built-in task."""
    data_weights: tuple[float, ...] = ()
    """Each source's share of the rows, as in: 3 1. Sources are repeated as needed. Unset: every row once."""
    eval_data: str | tuple[str, ...] | None = None
    """Held-out rows. Unset: some rows of the data are held out."""
    eval_rows: int | None = None
    """The most held-out rows. 0: no evaluation. Unset: all of --eval-data, or of a built-in GRPO task's own, or else
    64 of the data (a tenth at most)."""
    columns: tuple[str, ...] = ()
    """Other column names, ours on the left, as in: prompt=query answer=meta.result."""
    allow_left_out: bool = False
    """Train even if more than a twentieth of the rows can't be used."""
    dry_run: bool = False
    """Count the data, print a row and a memory plan, and stop."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    FREE = TrainConfig.FREE | {"eval_data", "eval_rows", "allow_left_out", "dry_run", "trust_remote_code"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "eval_rows")
        if self.model == "":  # an unset shell variable must not select the built-in model, or its task
            raise UsageError("--model needs a Hub id or a folder, and is empty.")
        if self.revision and (not self.model or os.path.isdir(self.model)):
            raise UsageError("--revision needs a --model on the Hub. A folder or a built-in model has no revisions.")
        for name in ("data", "eval_data"):
            if (given := getattr(self, name)) is not None:
                sources = tuple(given) if isinstance(given, list | tuple) else (given,)
                if not sources or not all(sources):
                    raise UsageError(f"--{name.replace('_', '-')} needs a file or a dataset, and is empty.")
                setattr(self, name, sources[0] if len(sources) == 1 else sources)

    @property
    def has_data(self) -> bool:
        """If not, the run is on the built-in task."""
        return bool(self.data or (self.eval_only and self.eval_data))

    def default_output_dir(self, recipe: str) -> str:
        """The scores of a run's own export go into that run's folder."""
        model = Path(self.model or "")
        is_export = model.name in (FINAL, BEST) and (model.parent / METRICS).is_file()
        if self.eval_only and is_export and os.access(model.parent, os.W_OK):
            return str(model.parent)
        return f"runs/{recipe}/{self.run_name}"

    @property
    def run_name(self) -> str:
        name = Path(self.model or "built-in").name
        if not self.data:
            return name
        first, *others = [self.data] if isinstance(self.data, str) else self.data
        return f"{name}-{re.sub(r'[*?]+', 'all', Path(first).stem)}" + (f"-and-{len(others)}-more" if others else "")


@dataclass(kw_only=True)
class DecoderFlags(RecipeFlags):
    """A decoder that reads chats, trained whole or through LoRA."""

    chat_template: str | None = None
    """A Jinja file, or another model's id or folder. The template is exported with the tokenizer."""
    template_arguments: tuple[str, ...] = ()
    """Variables for the chat template, as in: enable_thinking=false."""
    lora_rank: int = 0
    """Train a LoRA adapter of this rank, and export it (merged, with --merge-lora). 0 trains every weight, or, if
    --model is an adapter, that adapter."""
    lora_targets: tuple[str, ...] = ()
    """The modules that get an adapter, as in: q_proj v_proj. Unset: the language model's linear layers but the head."""
    lora_alpha: float | None = None
    """The adapter is scaled by alpha / rank. Unset: twice the rank."""
    lora_train_whole: tuple[str, ...] = ()
    """Modules to train whole beside the adapter, as in: embed_tokens lm_head."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen base in 4 bits (QLoRA), on one device or under DDP."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and not self.model:
            raise UsageError("--quantize needs a --model.")


@dataclass(kw_only=True)
class GRPOFlags(GRPOConfig, DecoderFlags):  # in this order, or the second base would bring back TrainConfig's defaults
    """GRPO on a decoder, with the user's own rewards, environment, tools or agent."""

    reward: tuple[str, ...] = ()
    """Reward functions, as file.py:function, in place of the recipe's own. Repeat the flag for several."""
    reward_model: str | None = None
    """A sequence-classification model, whose score is a reward after any of --reward, in place of the recipe's own."""
    reward_label: str | None = None
    """The label of --reward-model whose probability is the reward, as in POSITIVE. Needed if it has several."""
    environment: str | None = None
    """A class, as file.py:Class, that answers each reply. Its rewards are in place of the recipe's own."""
    agent: str | None = None
    """A function of (policy, row), as file.py:function, that plays an episode. It replaces the recipe's rewards too."""
    tool: tuple[str, ...] = ()
    """Functions that the model may call, as file.py:function, in place of the recipe's own."""
    response_template: str | None = None
    """A JSON file with transformers' response template, for reading tool calls."""
    instruction: str = ""
    """Text to add to each prompt's last message."""
    max_prompt_tokens: int | None = None
    """Leave out longer prompts. Those that leave no room for a reply are always left out."""
    sampler_url: str | None = None
    """A vLLM server to sample from, as in http://127.0.0.1:8000. Its key, if it has one, is read from VLLM_API_KEY."""
    sampler_dir: str | None = None
    """A folder that the server sees under the same path, for the weights. Unset: sampler/ in the output folder."""

    # The instruction is part of the rows, which a resumed run compares.
    FREE = DecoderFlags.FREE | GRPOConfig.FREE | {"sampler_url", "sampler_dir", "instruction"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "max_prompt_tokens")
        if self.sampler_dir and not self.sampler_url:
            raise UsageError("--sampler-dir is for the server of --sampler-url, which isn't given.")
        if self.reward_label is not None and not self.reward_model:
            raise UsageError("--reward-label is a label of --reward-model, which isn't given.")
        for name in ("reward_model", "environment", "agent", "response_template", "sampler_url"):
            if getattr(self, name) == "":
                raise UsageError(f"--{name.replace('_', '-')} is empty.")

    @property
    def run_name(self) -> str:
        return Path(self.model).name if self.model else f"built-in-seed-{self.seed}"

    @property
    def has_user_rewards(self) -> bool:
        return bool(self.reward or self.reward_model or self.environment or self.agent)
