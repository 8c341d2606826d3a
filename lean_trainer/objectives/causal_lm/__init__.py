"""Next-token prediction on transformers' decoders: packed rows, shared prefixes, and the head at targets only."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lean_trainer.errors import UsageError
from lean_trainer.kernels.compiling import Compiler
from lean_trainer.models.structure import (
    IGNORE,
    backbone,
    has_dropout,
    is_decoder,
    is_peft,
    max_positions,
    without_peft,
)
from lean_trainer.objectives.base import Collate, MicroBatch, MicroBatchLimits, Objective, OutputSpec, WithRouterLoss
from lean_trainer.objectives.causal_lm.head import Head, logits_at, read_logits
from lean_trainer.objectives.causal_lm.packing import backbone_outputs, build_pack, grown_pack_tokens, plan_packs
from lean_trainer.objectives.causal_lm.probe import enable_packing
from lean_trainer.objectives.model_loss import ModelLoss
from lean_trainer.objectives.rows import (
    KNOWN_COLUMNS,
    OTHER_INPUTS,
    OTHER_TARGETS,
    PER_TOKEN,
    Document,
    first_present,
    read_documents,
    without_padding,
)
from lean_trainer.strategies import Strategy

logger = logging.getLogger("lean_trainer")


class CausalLM(Objective):
    """The objective for a decoder, and its default: next-token log-probabilities, on packed rows.

    Rows have `input_ids`, and `labels` that line up with them (-100: no target; absent: every token).

    Masks such as `completion_mask` take targets away, and `position_ids` that restart keep documents apart.
    `collate`, if given, runs first, and its padding is stripped.
    """

    balances_by_length = gives_logprobs = True

    def __init__(self, collate: Collate | None = None) -> None:
        super().__init__()
        self.collate = collate

    def bind(self, model: Any, strategy: Strategy, dtype: torch.dtype) -> None:
        decoder = without_peft(model)
        title = type(decoder).__name__
        if not is_decoder(model) or (is_peft(model) and model.active_peft_config.is_prompt_learning):
            raise UsageError(
                f"CausalLM needs a transformers decoder with no virtual tokens. Use ModelLoss for {title}."
            )
        super().bind(model, strategy, dtype)
        support = enable_packing(decoder)
        if not support.plain_loss:
            raise UsageError(
                f"{title}'s own loss is not next-token cross-entropy alone, and CausalLM would drop the difference. "
                "Turn any other term off in its config.json, or in Python pass objective=ModelLoss()."
            )
        if not support.causal:
            raise UsageError(
                f"{title}'s logits depend on later tokens, so it can't be trained to predict them. "
                "If its config has `is_decoder` or `causal`, set that. Or in Python pass objective=ModelLoss()."
            )
        if support.obstacle and strategy.context_parallel_size > 1:
            raise UsageError(f"Context parallelism can't serve {title}: {support.obstacle}. Use cp=1.")
        if support.obstacle and strategy.is_main:
            logger.warning("%s takes the slower, padded path: %s.", title, support.obstacle)
        self.support, self.packed = support, support.obstacle is None
        self.head = Head(support.rule, self.kernels)
        self.has_dropout = has_dropout(model)
        self.vocabulary = self.logits_per_token = decoder.get_input_embeddings().weight.shape[0]
        self.positions = max_positions(decoder.config.get_text_config())
        self.grown_tokens = grown_pack_tokens(decoder) if self.packed else 0

    def speed_up(self, compiler: Compiler | None) -> Mapping[nn.Module, Callable[..., Any]]:
        self.head = Head(self.support.rule, self.kernels, compiler)
        return self.kernels.forward_overrides(self.model, compiled=compiler is not None) if self.packed else {}

    def check(self, row: Any) -> bool:
        if self.collate is None:
            return any(len(document.labels) for document in self._read(row, OutputSpec()))
        if isinstance(row, Mapping) and "input_ids" in row:
            self._read({key: row[key] for key in ("input_ids", "attention_mask") if key in row}, OutputSpec())
        return True

    def _read(self, row: Any, spec: OutputSpec) -> list[Document]:
        whole = self._adds_router_loss()  # which counts every token
        return read_documents(row, spec, vocabulary=self.vocabulary, positions=self.positions, whole=whole)

    def _adds_router_loss(self) -> bool:
        return self.support.router_loss is not None and torch.is_grad_enabled()

    def _collated(self, rows: Sequence[Any]) -> Sequence[Any]:
        if self.collate is None or not rows:
            return rows
        batch = self.collate(self.usable(rows))
        if column := first_present(batch, OTHER_INPUTS):
            raise UsageError(f"`collate` made `{column}`, and CausalLM reads tokens alone. Use ModelLoss(collate).")
        columns = {key: batch[key] for key in (*PER_TOKEN, *OTHER_TARGETS) if batch.get(key) is not None}
        if len(columns["input_ids"]) == 1 < len(rows) and "position_ids" in batch:  # a flattening collator
            starts = np.flatnonzero(np.asarray(batch["position_ids"][0]) == 0)[1:]
            columns = {key: np.split(np.asarray(value[0]), starts) for key, value in columns.items()}
        if len(columns["input_ids"]) != len(rows):
            raise UsageError(f"`collate` made {len(columns['input_ids'])} rows of {len(rows)}. It must keep each row.")
        collated = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        if self.columns is None:
            return collated
        # transformers' collators aren't given columns that the model doesn't take, such as masks. Put those back.
        return [
            {key: value for key, value in without_padding(old).items() if key not in self.columns}
            | without_padding(new)
            if isinstance(old, Mapping) and first_present(old, KNOWN_COLUMNS - self.columns)
            else new
            for old, new in zip(rows, collated, strict=True)
        ]

    def micro_batches(self, rows: Sequence[Any], spec: OutputSpec, limits: MicroBatchLimits) -> list[MicroBatch]:
        documents: list[Document] = []
        owners: list[int] = []  # the row of each document
        groups: dict[Hashable, list[int]] = {}  # the numbers of the documents that must stay together
        for index, row in enumerate(self._collated(rows)):
            try:
                needed = [document for document in self._read(row, spec) if len(document.sources)]
                key = index if limits.together is None else _group_key(rows[index], limits.together)
            except UsageError as error:
                raise UsageError(f"Row {index} of this rank's share: {error}") from None
            for document in needed:
                groups.setdefault(key, []).append(len(documents))
                documents.append(document)
                owners.append(index)
        # Rows that shared a prefix would share its dropout too, and the router's loss would count it once.
        share = self.packed and not (self.has_dropout and self.model.training) and not self._adds_router_loss()
        longest = max((len(document.ids) for document in documents), default=0)
        budget = self.token_budget(limits, longest)
        plan = plan_packs(
            [document.ids if self.packed else np.empty(longest) for document in documents],
            share=share,
            max_tokens=budget,
            grown_tokens=0 if limits.tokens else min(4 * budget, self.grown_tokens),
            max_rows=limits.rows,
            parts=len(self.strategy.devices),
            groups=list(groups.values()),
        )
        batches = []
        for numbers in plan:
            members = [documents[number] for number in numbers]
            lengths: Counter[int] = Counter()
            for number in numbers:
                lengths[owners[number]] += len(documents[number].sources)
            inputs = self._pack(members, share) if self.packed else _pad(members)
            tokens = sum(document.length for document in members)
            batches.append(MicroBatch(inputs, list(lengths), lengths.total(), tokens, list(lengths.values())))
        return batches

    def _pack(self, rows: list[Document], share: bool) -> dict[str, Any]:
        parts = self.strategy.context_parallel_size
        pack, places = build_pack([row.ids for row in rows], share=share, multiple=parts)
        wanted = np.concatenate([place[row.sources] for place, row in zip(places, rows, strict=True)])
        # The head runs where a position's hidden state is. Each part of the pack gets equally many slots for that.
        part, offset = np.divmod(wanted, len(pack.input_ids) // parts)
        width = np.bincount(part).max()
        slots = np.empty_like(wanted)
        for each in range(parts):
            slots[part == each] = each * width + np.arange((part == each).sum())
        sources, labels = np.zeros(parts * width, dtype=np.int64), np.full(parts * width, IGNORE)
        sources[slots], labels[slots] = offset, np.concatenate([row.labels for row in rows])
        arrays = {"sources": sources, "labels": labels, "slots": slots}
        if self._adds_router_loss():
            arrays["is_real"] = np.isin(np.arange(len(pack.input_ids)), np.concatenate(places))[None]
        return {"pack": pack} | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def forward(self, inputs: dict[str, Any], spec: OutputSpec) -> Tensor | WithRouterLoss:
        decoder, split = without_peft(self.model), self.strategy.split_tokens
        sources, labels = split(inputs["sources"]), split(inputs["labels"])
        if self.support.plain_head:
            outputs = self._run_backbone(backbone(decoder), inputs)
            hidden = outputs[0].flatten(0, 1).index_select(0, sources)
            values = self.head.run(decoder.get_output_embeddings(), hidden, labels, spec)
        else:
            logits = logits_at(decoder, inputs["padded"], sources, early=self.support.head_by_position)
            values = read_logits(logits.float() / spec.temperature, labels, spec)
        values = self.strategy.join_tokens(values)
        if spec.output == "loss":
            values = values.sum()
        elif self.packed:
            values = values.index_select(0, inputs["slots"])
        if self.support.router_loss and self._adds_router_loss():
            router_logits = [self.strategy.join_tokens(layer) for layer in outputs.router_logits]
            is_real = inputs["is_real"] if self.packed else inputs["padded"]["attention_mask"]
            return WithRouterLoss(values, self.support.router_loss(router_logits, is_real))
        return values

    def _run_backbone(self, backbone: nn.Module, inputs: dict[str, Any]) -> Any:
        if not self.packed:
            return backbone(**inputs["padded"], use_cache=False)
        pack, split = inputs["pack"], self.strategy.split_tokens
        attend = self.strategy.wrap_attention(partial(self.kernels.attention, pack.segments))
        return backbone_outputs(backbone, split(pack.input_ids), split(pack.position_ids), attend)

    def split(self, batch: MicroBatch, output: Tensor) -> Iterable[tuple[int, Tensor]]:
        return zip(batch.rows, output.cpu().split(list(batch.lengths)), strict=True)


def _group_key(row: Any, column: str) -> Hashable:
    value = row.get(column) if isinstance(row, Mapping) else None
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value  # equal tensors have different hashes
    if value is None or not isinstance(value, Hashable):
        raise UsageError(f"together={column!r} needs a number or a string in that column, and found {value!r:.40}.")
    return value


def _pad(rows: list[Document]) -> dict[str, Any]:
    """Padding goes on the right, where no causal layer lets it reach a real token."""
    ids = [torch.tensor(row.ids) for row in rows]
    width, real = max(map(len, ids)), pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    return {
        "padded": {"input_ids": pad_sequence(ids, batch_first=True), "attention_mask": real},
        "sources": torch.from_numpy(np.concatenate([row.sources + i * width for i, row in enumerate(rows)])),
        "labels": torch.from_numpy(np.concatenate([row.labels for row in rows])),
    }


class Multimodal(CausalLM):
    """The default for a multimodal decoder: `CausalLM` for text, and the model's own loss for other inputs."""

    own_loss: ModelLoss

    def bind(self, model: Any, strategy: Strategy, dtype: torch.dtype) -> None:
        super().bind(model, strategy, dtype)
        self._other_inputs = sorted((self.columns or set()) - {*PER_TOKEN, "special_tokens_mask"})
        # Kept out of the module tree, where the model would then appear twice.
        vars(self)["own_loss"] = ModelLoss()
        one_part = copy.copy(strategy)
        one_part.context_parallel_size = 1  # `micro_batches` refuses context parallelism, if it comes to that
        self.own_loss.bind(model, one_part, dtype)

    def _other_input(self, row: Any) -> str | None:
        return first_present(row, self._other_inputs) if isinstance(row, Mapping) else None

    def check(self, row: Any) -> bool:
        return self.own_loss.check(row) if self._other_input(row) else super().check(row)

    def micro_batches(self, rows: Sequence[Any], spec: OutputSpec, limits: MicroBatchLimits) -> list[MicroBatch]:
        column = next(filter(None, map(self._other_input, rows)), None)
        if column is None:
            return super().micro_batches(rows, spec, limits)
        if spec.output == "logprobs" or spec.temperature != 1 or self.strategy.context_parallel_size > 1:
            raise UsageError(f"Log-probabilities and context parallelism are for text alone, and a row has `{column}`.")
        return self.own_loss.micro_batches(rows, spec, limits)

    def forward(self, inputs: dict[str, Any], spec: OutputSpec) -> Any:
        if "batch" not in inputs:
            return super().forward(inputs, spec)
        own_loss = copy.copy(self.own_loss)
        own_loss.model = self.model  # under DP, this replica's
        return own_loss.forward(inputs, spec)

    def split(self, batch: MicroBatch, output: Any) -> Iterable[tuple[int, Tensor]]:
        return self.own_loss.split(batch, output) if "batch" in batch.inputs else super().split(batch, output)
