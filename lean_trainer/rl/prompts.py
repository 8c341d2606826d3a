"""From a row to the tokens that an episode starts from, and the limits on its length."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from lean_trainer.data.chat import encode_prompt, prompt_chat
from lean_trainer.data.encoding import about_row, tokenizer_state
from lean_trainer.data.fingerprint import hash_contents
from lean_trainer.data.nulls import padded_columns, unpadded
from lean_trainer.data.shapes import Chat
from lean_trainer.data.summary import Summary, Tokenized
from lean_trainer.errors import UsageError
from lean_trainer.models.positions import max_positions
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
        self.padded_columns: frozenset[str] = frozenset()  # those with Arrow's nulls
        text_config = model_config.get_text_config()
        self._positions, self._vocabulary = max_positions(text_config), text_config.vocab_size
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
        own = unpadded(row, self.padded_columns)
        text, passed = prompt or own["prompt"], self.tools if tools is None else tools
        if tools is None and self.tools and own.get("tools"):
            raise UsageError("it has `tools` of its own, beside those that were passed. Remove one of the two.")
        tools = (passed or own.get("tools")) if tools is None else (tools or None)
        if passed and isinstance(text, str):
            raise UsageError(
                "its prompt is a string, and only a chat template can show the tools. Give it as messages."
            )
        arguments = self.template_arguments | (own.get("chat_template_kwargs") or {})
        ids = encode_prompt(self.tokenizer, text, tools=tools, template_arguments=arguments)
        if max(ids, default=0) >= self._vocabulary:
            raise UsageError(f"token id {max(ids)} is outside the model's vocabulary of {self._vocabulary}.")
        self._require_room(len(ids))
        chat = None if isinstance(text, str) else prompt_chat(self.tokenizer, text, tools, arguments)
        return Prompt(prompt or row["prompt"], ids, chat)

    def _require_room(self, length: int) -> None:
        budget, new = self.config.max_episode_tokens, self.config.max_new_tokens
        if budget and length >= budget:
            raise PromptTooLong(f"its {length} tokens leave no room within max_episode_tokens={budget}.")
        if not budget and self._positions and length + new > self._positions:
            raise PromptTooLong(
                f"its {length} tokens and max_new_tokens={new} are more than the model's {self._positions} positions."
            )

    def next_turn_tokens(self, length: int) -> int:
        """How long a reply may be after this many tokens. 0 or less if there is no room."""
        most = self.config.max_new_tokens
        return min(most, self.longest_episode - length) if self.longest_episode else most


class PromptSummary(Summary):
    def headline(self) -> str:
        return f"{self.rows:,} rows, {self.tokens:,} tokens in prompts; {sum(self.left_out.values()):,} left out"


def fitting_prompts(rows: Any, prompts: Prompts, most_tokens: int | None) -> Tokenized:
    """The rows of a Dataset whose prompts leave room for a reply, and have at most `most_tokens`."""
    import datasets

    from lean_trainer.data.cache import cached_rows

    summary = PromptSummary()
    prompts.padded_columns = padded_columns(rows)

    def kept() -> Iterator[dict[str, int]]:
        for number, row in enumerate(rows):
            try:
                ids = prompts.of(row).ids
            except PromptTooLong:
                summary.count_left_out(number, "the prompt leaves no room for a reply")
                continue
            except UsageError as error:
                raise about_row(number, error) from None
            if most_tokens and len(ids) > most_tokens:
                summary.count_left_out(number, "the prompt is longer than --max-prompt-tokens")
            else:
                summary.count_kept(number, {"input_ids": ids}, False, [])
                yield {"number": number}
        if not summary.rows:
            raise UsageError(f"No prompt is short enough: {summary}")

    limits = [most_tokens, prompts.config.max_new_tokens, prompts.config.max_episode_tokens, prompts.longest_episode]
    template = [tokenizer_state(prompts.tokenizer), prompts.template_arguments, prompts.tools]
    numbers, note = cached_rows(
        ["fitting prompts", hash_contents(rows), limits, template],
        kept,
        features=datasets.Features({"number": datasets.Value("int64")}),
        make_note=lambda: asdict(summary),
    )
    return Tokenized(rows.select(list(numbers["number"]), keep_in_memory=True), PromptSummary(**note))
