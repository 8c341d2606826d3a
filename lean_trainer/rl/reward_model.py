"""A sequence-classification model as a reward."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from lean_trainer.data.chat.renderer import encode_chat
from lean_trainer.errors import UsageError
from lean_trainer.models.loading import Name, load_model, load_tokenizer
from lean_trainer.models.structure import max_positions
from lean_trainer.rl.answers.reasoning import reply_after_reasoning
from lean_trainer.strategies import Strategy

logger = logging.getLogger("lean_trainer")


class RewardModel:
    """The model's one logit for the whole chat, in its own template. Each rank holds a whole copy.

    It is shown the replies without their reasoning. With no template, it reads the prompt and the reply as a pair.
    """

    __name__ = "reward_model"

    def __init__(self, name: Name, *, strategy: Strategy, **load_options: Any) -> None:
        model = load_model(name, strategy=strategy, **load_options)
        if not type(model).__name__.endswith("ForSequenceClassification") or model.config.num_labels != 1:
            raise UsageError(
                f"A reward model must be a sequence classifier with one label, and {name} is a {type(model).__name__} "
                f"with {model.config.num_labels}."
            )
        self.tokenizer, self.device = load_tokenizer(name, strategy=strategy, **load_options), strategy.device
        self.model = model.to(self.device, torch.float32 if self.device.type == "cpu" else model.dtype).eval()
        positions = max_positions(model.config.get_text_config())
        self._longest = min(positions or self.tokenizer.model_max_length, self.tokenizer.model_max_length)
        self._has_warned = False

    def check_row(self, row: Mapping[str, Any]) -> None:
        prompt = row.get("prompt")
        if prompt and (length := len(self._inputs(prompt, "")["input_ids"])) >= self._longest:
            raise UsageError(
                f"The reward model reads {self._longest} tokens, and this prompt takes {length}, so no reply could be "
                "scored. Leave such rows out, as with --max-prompt-tokens."
            )

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float | None]:
        # One at a time: with padding, a score would depend on its neighbours, and so on the layout.
        pairs = [(prompt, self._score(prompt, reply)) for prompt, reply in zip(prompts, completions, strict=True)]
        # None for a whole group would mean "doesn't apply", and the group would learn from the other rewards alone.
        scored = [prompt for prompt, score in pairs if score is not None]
        return [score if prompt in scored else math.nan for prompt, score in pairs]

    @torch.inference_mode()
    def _score(self, prompt: Any, completion: Any) -> float | None:
        inputs = self._inputs(prompt, completion)
        if len(inputs["input_ids"]) > self._longest:
            if not self._has_warned:
                logger.warning("Chats of more than the reward model's %d tokens aren't learned from.", self._longest)
            self._has_warned = True
            return None
        batch = {name: torch.tensor([ids], device=self.device) for name, ids in inputs.items()}
        return self.model(**batch).logits[0, 0].item()

    def _inputs(self, prompt: Any, completion: Any) -> Mapping[str, list[int]]:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        completion = [
            turn | {"content": reply_after_reasoning(turn["content"] or "")} if turn["role"] == "assistant" else turn
            for turn in completion
        ]
        if self.tokenizer.chat_template:
            return {"input_ids": encode_chat(self.tokenizer, [*prompt, *completion])}
        texts = ("\n".join(str(turn["content"]) for turn in turns) for turns in (prompt, completion))
        return self.tokenizer(*texts, split_special_tokens=True, verbose=False)
