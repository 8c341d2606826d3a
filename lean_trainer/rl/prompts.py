"""From a row to the tokens that an episode starts from, and the limits on its length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lean_trainer.data.chat.messages import Chat
from lean_trainer.data.chat.renderer import renderer_of
from lean_trainer.data.dataset import is_arrow, iter_rows
from lean_trainer.data.encoding import Encoded, Tokenized, encode_rows, readable_again
from lean_trainer.data.prompts import prompt_row, prompt_rows
from lean_trainer.data.rows import BadRow, RowReader, UnwantedRow
from lean_trainer.errors import UsageError
from lean_trainer.models.structure import max_positions
from lean_trainer.rl.config import GRPOConfig


class PromptTooLong(UsageError):
    pass


@dataclass(frozen=True)
class Prompt:
    given: Any  # a string or messages, as rewards see it
    ids: list[int]
    chat: Chat | None  # None for a string


class Prompts:
    def __init__(
        self,
        tokenizer: Any,
        model_config: Any,
        config: GRPOConfig,
        template_arguments: Mapping[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        self.tokenizer, self.config, self.tools = tokenizer, config, tools
        self.template_arguments = dict(template_arguments or {})
        text_config = model_config.get_text_config()
        self._positions, self.vocabulary = max_positions(text_config), text_config.vocab_size
        if (config.max_episode_tokens or 0) > (self._positions or float("inf")):
            raise UsageError(
                f"max_episode_tokens={config.max_episode_tokens} is more than the model's {self._positions} positions."
            )
        self.longest_episode: int | None = config.max_episode_tokens or self._positions

    def of(self, row: Any, prompt: Any = None, *, tools: list[dict[str, Any]] | None = None) -> Prompt:
        """`prompt` takes the place of the row's own, and `tools`, which are schemas, that of all others."""
        if not isinstance(row, Mapping) or not (prompt or row.get("prompt")):
            found = f"the columns {list(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise UsageError(f"a row needs a `prompt` (text or messages) that isn't empty, and this is {found}.")
        given, shown = prompt or row["prompt"], self.tools if tools is None else tools
        is_own = given == row.get("prompt")
        renderer = renderer_of(self.tokenizer)
        if shown and (isinstance(given, str) or (is_own and renderer.is_rendered(given))):
            raise UsageError(
                "its prompt is a string, or already rendered, and only a chat template can show the tools. "
                "Give it as messages."
            )
        if tools is None and row.get("tools"):
            if shown:
                raise UsageError("it has `tools` of its own, beside those that were passed. Remove one of the two.")
            shown = row["tools"]
        arguments = self.template_arguments | (row.get("chat_template_kwargs") or {})
        ids, chat = renderer.encode_prompt(given, shown or None, arguments, from_row=is_own)
        if max(ids, default=0) >= self.vocabulary:
            raise UsageError(f"token id {max(ids)} is outside the model's vocabulary of {self.vocabulary}.")
        length, budget, new = len(ids), self.config.max_episode_tokens, self.config.max_new_tokens
        if budget and length >= budget:
            raise PromptTooLong(f"its {length} tokens leave no room within max_episode_tokens={budget}.")
        if not budget and self._positions and length + new > self._positions:
            raise PromptTooLong(
                f"its {length} tokens and max_new_tokens={new} are more than the model's {self._positions} positions."
            )
        return Prompt(given, ids, chat)

    def next_turn_tokens(self, length: int) -> int:
        """How long a reply may be after this many tokens. 0 or less if there is no room."""
        most = self.config.max_new_tokens
        return min(most, self.longest_episode - length) if self.longest_episode else most


def prepare_prompts(
    rows: Any,
    tokenizer: Any,
    model_config: Any,
    config: GRPOConfig,
    *,
    instruction: str = "",
    max_prompt_tokens: int | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> Tokenized:
    """`prompt_rows` of the rows that can be used and leave room for a reply, with a summary. `tools` are schemas."""
    rows, renderer = readable_again(rows), renderer_of(tokenizer)
    prompts = Prompts(tokenizer, model_config, config, template_arguments, tools)

    def encode(row: RowReader) -> Encoded:
        try:
            ids = prompts.of(prompt_row(row, renderer, instruction)).ids
        except PromptTooLong:
            is_own_limit = config.max_episode_tokens or max_prompt_tokens
            raise (UnwantedRow if is_own_limit else BadRow)("the prompt leaves no room for a reply") from None
        if max_prompt_tokens and len(ids) > max_prompt_tokens:
            raise UnwantedRow("the prompt is longer than --max-prompt-tokens")
        return [{"input_ids": ids}], False

    limits = [max_prompt_tokens, config.max_new_tokens, config.max_episode_tokens, prompts.longest_episode]
    settings = [limits, instruction, template_arguments, tools]
    summary = encode_rows(rows, tokenizer, encode, columns=["input_ids"], settings=settings).summary
    if left_out := set(summary.left_out_rows):
        others = (row for number, row in enumerate(iter_rows(rows)) if number not in left_out)
        rows = rows.select(summary.row_numbers(), keep_in_memory=True) if is_arrow(rows) else others
    return Tokenized(prompt_rows(rows, tokenizer, instruction=instruction), summary)
