"""The loss that a module computes itself: encoders, encoder-decoders, vision models and plain modules."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import IGNORE, has_head, is_decoder, is_transformers, max_positions, without_peft
from lean_trainer.objectives.base import Collate, MicroBatch, MicroBatchLimits, Objective, OutputSpec, row_length
from lean_trainer.objectives.rows import MASKS, OTHER_TARGETS, first_present
from lean_trainer.strategies import Strategy

# transformers' heads, by the end of their class names, whose loss is a mean over labels.
LABEL_HEADS = (
    *("Classification", "ForMaskedLM", "ForMultipleChoice", "ForQuestionAnswering"),
    *("ForConditionalGeneration", "EncoderDecoderModel"),
)
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "labels", "decoder_attention_mask")


class ModelLoss(Objective):
    """The objective for a model that computes its own loss, such as an encoder or a plain module.

    `collate(rows)` makes a batch: a dict of the model's keyword arguments, or a tuple of its positional ones.

    The model returns a mean loss: alone, as `loss` in a dict, or first in a tuple. `weight(batch)` is that mean's
    denominator. It is known for transformers' heads, and is the row count for a plain module.

    Any loss but that of transformers' own heads may compare rows, as a contrastive one does. A rank's rows are then
    split only if `micro_batch_size` or `micro_batch_tokens` is set.
    """

    def __init__(self, collate: Collate | None = None, weight: Callable[[Any], float] | None = None) -> None:
        super().__init__()
        self.collate, self.weight = collate, weight

    def bind(self, model: nn.Module, strategy: Strategy, dtype: torch.dtype) -> None:
        if strategy.context_parallel_size > 1:
            raise UsageError("Context parallelism needs a decoder on the CausalLM objective. Use cp=1.")
        super().bind(model, strategy, dtype)
        config = getattr(without_peft(model), "config", None)
        is_stock = type(without_peft(model)).forward.__module__.startswith("transformers.")
        self.sums_over_rows = is_stock and (is_decoder(model) or has_head(model, *LABEL_HEADS))
        self.pad_id = getattr(config, "pad_token_id", None) or 0
        self.encoder_decoder = getattr(config, "is_encoder_decoder", False)
        self.extra = {"use_cache": False} if "use_cache" in (self.columns or ()) or is_decoder(model) else {}
        # For each column of tokens, the config of the part that reads it.
        self.readers = {"input_ids": getattr(config, "encoder", config)} if is_transformers(model) else {}
        if self.encoder_decoder:
            self.readers["labels"] = getattr(config, "decoder", config)

    def check(self, row: Any) -> bool:
        if self.columns is not None and isinstance(row, Mapping):
            self._refuse_ignored_columns(row, self.columns)
        for column, config in self.readers.items():
            if not row_length(row) or not _is_token_list(row.get(column)):  # then `collate` makes the tokens
                continue
            ids = torch.as_tensor(row[column])
            vocabulary, positions = getattr(config, "vocab_size", None), max_positions(config)
            known = ids[ids != IGNORE] if column == "labels" else ids
            if vocabulary and len(bad := known[(known < 0) | (known >= vocabulary)]):
                raise UsageError(f"token id {bad[0]} is outside the model's vocabulary of {vocabulary}.")
            if positions and ids.shape[-1] > positions:
                raise UsageError(f"its {ids.shape[-1]} tokens are more than the model's {positions} positions.")
        return True

    def _refuse_ignored_columns(self, row: Mapping[str, Any], taken: set[str]) -> None:
        if column := first_present(row, sorted({*MASKS, *OTHER_TARGETS, "seq_lengths"} - taken)):
            raise UsageError(f"the model's own loss would ignore its `{column}`. Apply it to `labels`, and drop it.")
        positions = torch.as_tensor(row["position_ids"]) if first_present(row, ["position_ids"]) else None
        if positions is not None and positions.ndim == 1 and ((positions[1:] == 0) & (positions[:-1] > 0)).any():
            raise UsageError("its `position_ids` restart, and ModelLoss can't keep documents apart. Split the row.")

    def micro_batches(self, rows: Sequence[Any], spec: OutputSpec, limits: MicroBatchLimits) -> list[MicroBatch]:
        for row in rows:  # on a GPU, a bad id would end in a device-side assert
            self.check(row)
        batches = []
        for group in self._group({index: row_length(row) for index, row in enumerate(rows)}, limits):
            batch = self._collated(rows, group)
            lengths = dict(zip(group, _lengths_in(batch, [rows[index] for index in group]), strict=True))
            # Raw rows have a length only once they are collated, and may then need splitting.
            parts = self._group(lengths, limits, devices=1) if not row_length(rows[group[0]]) else [group]
            for part in parts:
                inputs = batch if len(parts) == 1 else self._collated(rows, part)
                weight = self._weigh(inputs, len(part)) if spec.output == "loss" else len(part)
                if weight > 0:  # a mean over nothing is NaN
                    tokens = sum(lengths[index] for index in part)
                    batches.append(MicroBatch({"batch": inputs, "weight": weight}, part, weight, tokens))
        return batches

    def _group(self, lengths: dict[int, int], limits: MicroBatchLimits, devices: int | None = None) -> list[list[int]]:
        """Split rows, given by index with their lengths, into groups that are within the limits once padded."""
        may_split = self.sums_over_rows or limits.tokens
        budget = self.token_budget(limits, max(lengths.values(), default=0)) if may_split else math.inf
        most = min(limits.rows or len(lengths), math.ceil(len(lengths) / (devices or len(self.strategy.devices))))
        groups: list[list[int]] = []
        # Longest first, so that a group's first row sets its padded width and little is padding.
        for index in sorted(lengths, key=lambda index: -lengths[index]):
            if groups and len(groups[-1]) < most and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= budget:
                groups[-1].append(index)
            else:
                groups.append([index])
        return [sorted(group) for group in groups]

    def _collated(self, rows: Sequence[Any], group: list[int]) -> Any:
        batch = (self.collate or self._stack)(self.usable([rows[index] for index in group]))
        return dict(batch) if isinstance(batch, Mapping) else batch

    def _stack(self, rows: list[Any]) -> Any:
        """The default collator: pad token columns on the right, and stack the rest."""
        if not isinstance(rows[0], Mapping):
            return default_collate(rows)
        batch = {}
        for key in rows[0]:
            values = [torch.as_tensor(row[key]) for row in rows]
            name = "labels" if key == "label" and self.columns else key
            if key in TOKEN_COLUMNS and values[0].ndim == 1:
                filler = {"input_ids": self.pad_id, "labels": IGNORE}.get(key, 0)
                batch[name] = pad_sequence(values, batch_first=True, padding_value=filler)
            else:
                batch[name] = torch.stack(values)
        if "attention_mask" in (self.columns or ()) and "attention_mask" not in batch and row_length(rows[0]):
            real = [torch.ones(row_length(row), dtype=torch.long) for row in rows]
            batch["attention_mask"] = pad_sequence(real, batch_first=True) if batch["input_ids"].ndim == 2 else None  # type: ignore[assignment]
        return batch

    def _weigh(self, batch: Any, rows: int) -> float:
        if self.weight is not None:
            return float(self.weight(batch))
        labels = batch.get("labels") if isinstance(batch, dict) else None
        classes = labels if isinstance(labels, Tensor) and not labels.is_floating_point() else None
        model = without_peft(self.model)
        if not is_transformers(model):
            if classes is None or (classes.ndim == 1 and not (classes == IGNORE).any()):
                return rows
        else:
            multimodal = not self.encoder_decoder and has_head(model, "ForConditionalGeneration")
            if classes is not None and (is_decoder(model) or multimodal):
                return int((classes[:, 1:] != IGNORE).sum())
            if has_head(model, *LABEL_HEADS):
                return rows if classes is None else int((classes != IGNORE).sum())
        raise UsageError(
            f"What {type(model).__name__}'s loss is a mean over can't be told from its batch. "
            "Pass objective=ModelLoss(collate, weight=lambda batch: <the mean's denominator>)."
        )

    def forward(self, inputs: dict[str, Any], spec: OutputSpec) -> Any:
        batch = inputs["batch"]
        if isinstance(batch, dict):
            output = self.model(**self.extra | batch)
        else:
            output = self.model(*batch) if isinstance(batch, tuple | list) else self.model(batch)
        if isinstance(output, Mapping):
            loss, logits = output.get("loss"), output.get("logits")
        else:
            parts = output if isinstance(output, tuple | list) else [output]
            loss, logits = (next((p for p in parts if (p.ndim == 0) == scalar), None) for scalar in (True, False))
        if spec.output == "loss":
            if loss is None or loss.numel() != 1:
                raise UsageError(f"{type(self.model).__name__} returned no scalar loss. Do the rows have labels?")
            return loss.float().sum() * inputs["weight"]
        if logits is None:
            raise UsageError("To predict, the model must return `logits` in a dict, or (loss, logits).")
        if callable(spec.output):
            return spec.output(logits.float()), logits.ndim == 3
        if spec.output == "logprobs":
            raise UsageError('output="logprobs" is for decoders. Use "tokens", "logits" or a function.')
        tokens = spec.output == "tokens" or (spec.output is None and logits.ndim == 3)
        return logits.argmax(-1) if tokens else logits.float(), logits.ndim == 3

    def split(self, batch: MicroBatch, output: tuple[Tensor, bool]) -> Iterable[tuple[int, Tensor]]:
        (values, per_token), columns = output, batch.inputs["batch"]
        real = None
        if per_token and isinstance(columns, dict):
            real = columns.get("decoder_attention_mask" if self.encoder_decoder else "attention_mask")
            if real is None and self.encoder_decoder and "labels" in columns:
                real = columns["labels"] != IGNORE
        if real is None or real.shape != values.shape[:2]:
            return zip(batch.rows, values.cpu(), strict=True)
        return zip(
            batch.rows, (row[mask.bool()] for row, mask in zip(values.cpu(), real.cpu(), strict=True)), strict=True
        )


def _lengths_in(batch: Any, rows: list[Any]) -> list[int]:
    """Each row's number of tokens. That of a raw row is read from the batch that `collate` made."""
    ids = batch.get("input_ids") if isinstance(batch, dict) else None
    if row_length(rows[0]) or not isinstance(ids, Tensor) or len(ids) != len(rows):
        return [row_length(row) for row in rows]
    real = batch.get("attention_mask")
    if not isinstance(real, Tensor) or real.shape != ids.shape:
        real = torch.ones_like(ids)
    return real.reshape(len(rows), -1).count_nonzero(dim=1).tolist()


def _is_token_list(value: Any) -> bool:
    return hasattr(value, "__len__") and len(value) > 0 and not isinstance(value[0], str | list)
