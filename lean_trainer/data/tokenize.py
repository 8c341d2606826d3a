"""Rows tokenised once for training: for a decoder, for an encoder-decoder, or as preference pairs.

Each function takes two limits. `max_length` asks for longer rows to be cut, and a cut row gets no EOS. `model_length`
is the most that the model takes, and a row that is still longer is left out whole.
"""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lean_trainer.data.chat.messages import as_text, parse_json
from lean_trainer.data.chat.renderer import added_tokens, end_token, text_ending
from lean_trainer.data.chat.shapes import read_preference, read_shape, refuse_preference
from lean_trainer.data.chat.targets import Labelled, TargetEncoder, note_inner_eos
from lean_trainer.data.dataset import iter_rows
from lean_trainer.data.encoding import Encoded, Example, Tokenized, encode_rows, readable_again
from lean_trainer.data.rows import MAX_ROW_CHARACTERS, SIDES, BadRow, RowReader, UnwantedRow, fold, way_to_ignore
from lean_trainer.errors import UsageError, printable
from lean_trainer.models.structure import IGNORE
from lean_trainer.objectives.rows import MASKS, PER_TOKEN, document_starts, without_padding

Columns = dict[str, np.ndarray]
UNLABELLED = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class Limits:
    max_length: int | None
    model_length: int | None

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise UsageError(f"--max-length must be 2 or more, not {self.max_length}.")

    def fit(self, examples: list[Example]) -> Encoded:
        """The examples cut to `max_length`, without those that it leaves with no target."""
        kept, was_cut = [], False
        for example in examples:
            if not _has_target(example):
                raise BadRow("it has no target")
            if self.max_length and len(example["labels"]) > self.max_length:
                example, was_cut = {name: values[: self.max_length] for name, values in example.items()}, True
                if not _has_target(example):
                    continue
            positions = example.get("position_ids")  # they start again with each document of a packed row
            self.require_room(max(positions) + 1 if positions else len(example["labels"]))
            kept.append(example)
        if not kept:
            raise UnwantedRow(f"no target lies within the first {self.max_length} tokens (--max-length)")
        return kept, was_cut

    def cuts(self, *sequences: list[int]) -> bool:
        return self.max_length is not None and max(map(len, sequences)) > self.max_length

    def require_room(self, length: int) -> None:
        if self.model_length and length > self.model_length:
            raise BadRow(f"it is longer than the model's {self.model_length} positions (--max-length cuts such rows)")


def tokenize_rows(
    rows: Any,
    tokenizer: Any,
    *,
    max_length: int | None = None,
    model_length: int | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> Tokenized:
    """`input_ids` and `labels` for a decoder. A chat's targets are the assistant's turns; a text's, all of it.

    Rows that have `input_ids` are taken as they are. If some hold several documents, `position_ids` is a third column.
    """
    limits, encoder = Limits(max_length, model_length), TargetEncoder(tokenizer, template_arguments)
    rows, vocabulary = readable_again(rows), len(tokenizer)
    names = ["input_ids", "labels", "position_ids"] if _may_be_packed(rows) else ["input_ids", "labels"]

    def encode(row: RowReader) -> Encoded:
        tokens = _labelled(_pop(row, *PER_TOKEN, "seq_lengths"), vocabulary) if row.find("input_ids") else None
        _require_example(row)
        if tokens:
            return limits.fit([tokens])
        if "continues" in row.columns and row.take("continues") and row.find("text"):
            labelled = [encoder.encode_piece(as_text(row.take("text")))]
        else:
            labelled = encoder.encode(read_shape(row, needs_reply=True), row)
        examples = [{"input_ids": ids, "labels": labels} for ids, labels in labelled]
        if "position_ids" in names:
            examples = [each | {"position_ids": list(range(len(each["labels"])))} for each in examples]
        return limits.fit(examples)

    return encode_rows(rows, tokenizer, encode, columns=names, settings=[limits, template_arguments])


def tokenize_pairs(
    rows: Any,
    tokenizer: Any,
    *,
    max_length: int | None = None,
    model_length: int | None = None,
    keep_text: bool = False,
) -> Tokenized:
    """`input_ids`, `attention_mask` and `labels` for an encoder-decoder, from `source` and `target` columns.

    `keep_text` adds `target` as it was read, to compare predictions with.
    """
    limits, eos, vocabulary = Limits(max_length, model_length), end_token(tokenizer), len(tokenizer)
    source_ending, target_ending = added_tokens(tokenizer)[1], text_ending(tokenizer, target=True)
    added_to_target = len(added_tokens(tokenizer, target=True)[1])

    def cut_source(ids: list[int]) -> list[int]:
        """A source is only read, and an encoder expects the tokenizer's ending."""
        if max_length is None or len(ids) <= max_length:
            return ids
        if max_length <= len(source_ending):
            raise UsageError(f"The tokenizer's ending leaves no room in {max_length} tokens. Raise --max-length.")
        return ids[: max_length - len(source_ending)] + source_ending

    def tokenize(row: RowReader) -> tuple[list[int], list[int]]:
        if "source" not in row.columns and "target" not in row.columns:
            raise UsageError(
                f"Expected the columns source and target, and found {row.names()}. "
                "Map them with --columns source=THEIRS target=THEIRS."
            )
        source, target = as_text(row.take("source"), row), as_text(row.take("target"), row)
        if not source.strip() or not target.strip():
            raise BadRow("the source or the target is empty (map other names with --columns source=A target=B)")
        note_inner_eos(row, tokenizer.eos_token, source, target)
        labels = tokenizer(text_target=target, verbose=False)["input_ids"]
        labels = labels[: len(labels) - added_to_target]
        if labels[-1:] == [eos]:  # the text spells it out
            labels.pop()
        return tokenizer(source, verbose=False)["input_ids"], labels + target_ending

    def encode(row: RowReader) -> Encoded:
        _require_example(row)
        ids, labels = _read_pair_tokens(row, vocabulary) if row.find("input_ids") else tokenize(row)
        source, target = cut_source(ids), labels[:max_length]
        limits.require_room(max(len(source), len(target)))
        example: Example = {"input_ids": source, "attention_mask": [1] * len(source), "labels": target}
        if keep_text:
            example["target"] = as_text(row.take("target"))
        return [example], limits.cuts(ids, labels)

    names, texts = ["input_ids", "attention_mask", "labels"], ["target"] if keep_text else []
    return encode_rows(rows, tokenizer, encode, columns=names, text_columns=texts, settings=[limits])


def tokenize_preferences(
    rows: Any,
    tokenizer: Any,
    *,
    max_length: int | None = None,
    model_length: int | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> Tokenized:
    """`chosen_input_ids`, `chosen_labels`, `rejected_input_ids` and `rejected_labels`. The replies are the targets."""
    encoder = PreferenceEncoder(
        tokenizer, max_length=max_length, model_length=model_length, template_arguments=template_arguments
    )

    def encode(row: RowReader) -> Encoded:
        columns, was_cut = encoder.encode(row)
        return [columns], was_cut

    names = [f"{side}_{name}" for side in SIDES for name in ("input_ids", "labels")]
    return encode_rows(rows, tokenizer, encode, columns=names, settings=[max_length, model_length, template_arguments])


class PreferenceEncoder:
    """Tokenises one preference pair at a time, for streams."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        model_length: int | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._limits, self._vocabulary = Limits(max_length, model_length), len(tokenizer)
        self._encoder = TargetEncoder(tokenizer, template_arguments)

    def encode(self, row: Any) -> tuple[Example, bool]:
        """The row's four columns, and whether a side was cut. Raises BadRow for a row that can't be used."""
        row = row if isinstance(row, RowReader) else RowReader(row)
        row.require_switched_on()
        if row.find("margin"):
            raise UsageError(f"It has a `margin`, which the loss would ignore. {way_to_ignore('margin')}")
        has_tokens = row.find("chosen_input_ids", "rejected_input_ids")
        sides = _read_preference_tokens(row, self._vocabulary) if has_tokens else self._encode_sides(row)
        (chosen, _), (rejected, _) = sides
        if chosen == rejected:
            raise BadRow("the chosen and rejected sides are the same")
        columns: Example = {}
        for side, (ids, labels) in zip(SIDES, sides, strict=True):
            [example], _ = self._limits.fit([{"input_ids": ids, "labels": labels}])
            columns |= {f"{side}_{name}": values for name, values in example.items()}
        if columns["chosen_input_ids"] == columns["rejected_input_ids"]:
            limit = self._limits.max_length
            raise UnwantedRow(f"the two sides are the same within the first {limit} tokens (--max-length)")
        return columns, self._limits.cuts(chosen, rejected)

    def _encode_sides(self, row: RowReader) -> list[Labelled]:
        sides = [example for side in read_preference(row) for example in self._encoder.encode(side, row)]
        if len(sides) > 2:
            raise BadRow("a side has several replies, and the chat template can't show them all whole at once")
        # A token may span the end of the prompt on one side only. Start both sides' targets there.
        starts = [next((at for at, label in enumerate(labels) if label != IGNORE), 1) for _, labels in sides]
        first = min(starts)
        if sides[0][0][:first] == sides[1][0][:first]:
            for (ids, labels), start in zip(sides, starts, strict=True):
                labels[first:start] = ids[first:start]
        return sides


def _has_target(example: Example) -> bool:
    return example["labels"].count(IGNORE) < len(example["labels"])


def _require_example(row: RowReader) -> None:
    """Refuse a row that is not simply an example to imitate."""
    refuse_preference(row)
    row.require_approval()
    row.require_switched_on()


def show_row(row: Mapping[str, Any], tokenizer: Any) -> str:
    """A tokenised row or preference pair as text, with its targets between ⟦ and ⟧."""
    if "chosen_input_ids" in row:
        sides = {side: {name: row[f"{side}_{name}"] for name in ("input_ids", "labels")} for side in SIDES}
        return "\n".join(f"{side.title()}:\n{show_row(columns, tokenizer)}" for side, columns in sides.items())

    def decode(ids: Any) -> str:
        return printable(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    ids = [int(token) for token in row["input_ids"]]
    labels = [int(label) for label in row.get("labels", ids)]
    if len(labels) != len(ids) or any(label not in (token, IGNORE) for token, label in zip(ids, labels, strict=True)):
        return f"{decode(ids)}\n⟦{decode(label for label in labels if label != IGNORE)}⟧"
    runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE)
    texts = ((is_target, decode(token for token, _ in run)) for is_target, run in runs)
    return "".join(f"⟦{text}⟧" if is_target else text for is_target, text in texts)


# Rows that already have `input_ids` are brought to the columns that tokenised text has.


def _read_pair_tokens(row: RowReader, vocabulary: int) -> tuple[list[int], list[int]]:
    """An encoder-decoder's `input_ids` and `labels`, without padding."""
    if (labels := _pop(row, "labels").get("labels")) is None:
        raise UsageError("It has `input_ids` and no `labels`. An encoder-decoder needs the target's tokens too.")
    if not len(targets := np.flatnonzero(labels != IGNORE)):
        raise BadRow("`labels` has no target")
    _require_known(labels[targets], vocabulary)
    return _labelled(_pop(row, *UNLABELLED), vocabulary)["input_ids"], labels[: targets[-1] + 1].tolist()


def _read_preference_tokens(row: RowReader, vocabulary: int) -> list[Labelled]:
    """Each side's ids and labels. A side with no labels or mask is the reply to `prompt_input_ids`."""
    prompt, sides = _pop(row, *UNLABELLED, prefix="prompt_"), []
    for side in SIDES:
        given = _pop(row, *UNLABELLED, "labels", *MASKS, prefix=f"{side}_")
        if "input_ids" not in given:
            raise BadRow(f"the {side} side is missing")
        if given.keys().isdisjoint(("labels", *MASKS)):
            if "input_ids" not in prompt:
                raise UsageError(f"It needs `{side}_labels` or `prompt_input_ids`, to tell the reply from the prompt.")
            start, reply = without_padding(prompt)["input_ids"], without_padding(given)["input_ids"]
            given = {"input_ids": np.append(start, reply), "labels": np.append(np.full_like(start, IGNORE), reply)}
        columns = _labelled(given, vocabulary)
        sides.append((columns["input_ids"], columns["labels"]))
    return sides


def _pop(row: RowReader, *names: str, prefix: str = "") -> Columns:
    return {name: _integers(row.pop(prefix + name), prefix + name) for name in names if row.find(prefix + name)}


def _integers(value: Any, name: str) -> np.ndarray:
    value = parse_json(value, f"`{name}`")
    if isinstance(value, list) and len(value) > MAX_ROW_CHARACTERS:
        raise UsageError(f"It has more than {MAX_ROW_CHARACTERS:,} tokens. Split or remove it.")
    with contextlib.suppress(ValueError):  # lists of uneven shapes
        array = np.asarray(value)
        if array.ndim == 1 and array.dtype.kind in "iubf" and (array % 1 == 0).all():
            return array.astype(np.int64)
    raise UsageError(f"Its `{name}` must be a flat list of integers.")


def _labelled(given: Columns, vocabulary: int) -> dict[str, list[int]]:
    """`input_ids` without padding, `labels` with the masks applied, and `position_ids`."""
    columns = without_padding(given)
    ids, labels = columns["input_ids"], columns.get("labels", columns["input_ids"]).copy()
    if not len(ids):
        raise BadRow("`input_ids` is empty")
    for name in columns.keys() & MASKS:
        if columns[name] is None or not np.isin(columns[name], (0, 1)).all():
            raise UsageError(f"Its `{name}` must have a 0 or a 1 for each of its input_ids.")
        labels[columns[name] == 0] = IGNORE
    _require_known(np.concatenate([ids, labels[labels != IGNORE]]), vocabulary)
    starts = document_starts(columns)
    labels[starts] = IGNORE  # nothing predicts a document's first token
    positions = np.arange(len(ids)) - np.repeat(starts, np.diff([*starts, len(ids)]))
    return {"input_ids": ids.tolist(), "labels": labels.tolist(), "position_ids": positions.tolist()}


def _require_known(ids: np.ndarray, vocabulary: int) -> None:
    if len(unknown := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UsageError(
            f"It has the token id {unknown[0]}, and the tokenizer has {vocabulary} tokens. "
            "Use the model whose tokenizer made these rows."
        )


def _may_be_packed(rows: Any) -> bool:
    """Whether some row may hold several documents, so that the result needs a `position_ids` column."""
    names = getattr(rows, "column_names", None)
    if names is not None and "input_ids" not in map(fold, names):
        return False
    return any(_row_may_be_packed(RowReader(values)) for values in iter_rows(rows) if isinstance(values, Mapping))


def _row_may_be_packed(row: RowReader) -> bool:
    if not row.find("input_ids"):
        return False
    try:
        numbers_documents = any((mask > 1).any() for mask in _pop(row, "attention_mask").values())
    except UsageError:  # it is raised again, with the row's number, when the row is read
        return False
    return numbers_documents or bool(row.find("position_ids", "seq_lengths"))
