"""The keys and values of a batch that is being decoded: each prompt's once, and each completion's own."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer.lm.attention import Options, kernel_works, packed_attention, run_backbone
from lean_trainer.lm.packing import Pack, build_pack, plan_packs

PREFILL_TOKENS = 4096


class Decoder:
    """Row r continues prompt `r // group_size`. Layers are told apart by the order in which they call."""

    def __init__(self, backbone: nn.Module, prompts: Sequence[np.ndarray], group_size: int, steps: int) -> None:
        weight = next(backbone.parameters())
        self.backbone, self.prompts, self.device = backbone, prompts, weight.device
        self.group_size, self.steps, self.step = group_size, steps, 0
        self.kernel = kernel_works(weight.device, weight.dtype)
        self.dtype = torch.float32  # of the cache: in half precision, large attention scores would be too coarse
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        self.width = max(map(len, prompts))
        self.rows = torch.arange(len(prompts) * group_size, device=self.device)
        self.biases: dict[int | None, Tensor] = {}
        self.shared: list[list[Tensor]] = []  # by layer, keys and values [prompts, heads, width, dim]
        self.own: list[list[Tensor]] = []  # by layer, keys and values [rows, heads, steps, dim]

    def prefill(self) -> Tensor:
        """Run each prompt once. Returns each row's last hidden state."""
        hidden: dict[int, Tensor] = {}
        for group in plan_packs(self.prompts, share=True, max_tokens=max(PREFILL_TOKENS, 2 * self.width)):
            pack, places = build_pack([self.prompts[index] for index in group], share=True)
            # Prompts end in the cache's last column, so that a key's distance from a query is alike in all rows.
            columns = np.concatenate([np.arange(self.width - len(place), self.width) for place in places])
            owners = np.repeat(group, [len(place) for place in places])
            where = [torch.from_numpy(a).to(self.device) for a in (owners, columns, np.concatenate(places))]
            pack, self.layer = pack.to(self.device), 0
            states = run_backbone(self.backbone, pack.input_ids, pack.position_ids, partial(self._keep, pack, where))
            hidden |= zip(group, states[[int(place[-1]) for place in places]], strict=True)
        return torch.stack([hidden[index] for index in sorted(hidden)]).repeat_interleave(self.group_size, 0)

    def _keep(
        self, pack: Pack, where: list[Tensor], query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        owners, columns, places = where
        if self.layer == len(self.shared):
            self.shared.append(self._caches(torch.zeros, len(self.prompts), self.width, key, value))
            self.own.append(self._caches(torch.empty, len(self.rows), self.steps, key, value))
        for cache, new in zip(self.shared[self.layer], (key, value), strict=True):
            cache[owners, :, columns] = new[places].to(self.dtype)
        self.layer += 1
        return packed_attention(pack, query, key, value, options, kernel=self.kernel)

    def _caches(self, make: Callable[..., Tensor], rows: int, length: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Keys lie transposed in memory, as the product with the queries reads them."""
        make = partial(make, rows, key.shape[1], dtype=self.dtype, device=self.device)
        return [make(key.shape[2], length).mT, make(length, value.shape[2])]

    def advance(self, tokens: Tensor) -> Tensor:
        """Append one token to each row. Returns the rows' new hidden states."""
        self.layer, self.biases = 0, {}
        positions = self.lengths[self.rows // self.group_size] + self.step
        self.step += 1
        return run_backbone(self.backbone, tokens, positions, self._attend)

    def keep_rows(self, places: Tensor) -> None:
        """Drop every row but those at `places`."""
        self.rows = self.rows[places]
        for caches in self.own:
            for index, cache in enumerate(caches):
                cache[: len(places), :, : self.step] = cache[places, :, : self.step]
                caches[index] = cache[: len(places)]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        (shared_keys, shared_values), (keys, values) = self.shared[self.layer], self.own[self.layer]
        self.layer += 1
        keys[:, :, self.step - 1], values[:, :, self.step - 1] = key, value
        grouped = query.to(self.dtype).unflatten(1, (key.shape[1], -1)) * options.scale
        scores = torch.cat([self._per_prompt(grouped, shared_keys.mT), grouped @ keys[:, :, : self.step].mT], -1)
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        weights = scores.add_(self._bias(options.window)).softmax(-1)
        output = weights[..., self.width :] @ values[:, :, : self.step]
        output += self._per_prompt(weights[..., : self.width], shared_values)
        return output.flatten(1, 2).to(query.dtype)

    def _per_prompt(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply [rows, heads, repeats, n] by its prompt's [heads, n, m], reading each prompt's matrix once."""
        full = len(self.prompts) * self.group_size
        complete = len(rows) == full
        if not complete:
            rows = rows.new_zeros(full, *rows.shape[1:]).index_copy_(0, self.rows, rows)
        stacked = rows.unflatten(0, (-1, self.group_size)).transpose(1, 2).flatten(2, 3)
        product = (stacked @ shared).unflatten(2, (self.group_size, -1)).transpose(1, 2).flatten(0, 1)
        return product if complete else product[self.rows]

    def _bias(self, window: int | None) -> Tensor:
        """Minus infinity at the prompts' padding, and outside the window."""
        if window not in self.biases:
            end = self.width + self.step
            first = (self.width - self.lengths[self.rows // self.group_size]).clamp(min=end - (window or end))
            hidden = torch.arange(end, device=self.device) < first[:, None, None, None]
            self.biases[window] = torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, -torch.inf)
        return self.biases[window]
