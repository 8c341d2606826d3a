"""The keys and values of a batch that is being decoded: each prompt's once, and each completion's own."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.lm.attention import Options, kernel_works, packed_attention, run_backbone
from lean_trainer.lm.packing import Pack, build_pack, plan_packs

PREFILL_TOKENS = 4096
GROWTH = 32  # the completions' cache is allocated for this many more tokens at a time
# For many thin products, a CPU's weighted sum of embeddings is twice as fast as its matrix kernel.
BAG_DEVICES = ("cpu",)


class Decoder:
    """Row r continues prompt `r // group_size`. Layers are told apart by the order in which they call.

    The caches are fp32: in half precision, large attention scores would be too coarse. They have their heads first, so
    that a head's queries for one prompt are one matrix, and their keys transposed, as the product reads them.
    """

    def __init__(self, backbone: nn.Module, prompts: Sequence[np.ndarray], group_size: int) -> None:
        weight = next(backbone.parameters())
        self.backbone, self.prompts, self.device = backbone, prompts, weight.device
        self.group_size, self.step = group_size, 0
        self.kernel = kernel_works(weight.device, weight.dtype)
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        self.width = max(map(len, prompts))
        self.rows = torch.arange(len(prompts) * group_size, device=self.device)
        self.shared: list[tuple[Tensor, Tensor]] = []  # by layer: keys [heads, prompts, dim, width], and values
        self.own: list[tuple[Tensor, Tensor]] = []  # by layer: keys [heads, rows, dim, steps], and values
        self.biases: dict[int | None, Tensor] = {}
        self.bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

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
            zeros = partial(torch.zeros, key.shape[1], dtype=torch.float32, device=self.device)
            for caches, rows, length in ((self.shared, len(self.prompts), self.width), (self.own, len(self.rows), 0)):
                caches.append((zeros(rows, key.shape[2], length), zeros(rows, length, value.shape[2])))
        keys, values = self.shared[self.layer]
        keys.mT[:, owners, columns] = key[places].transpose(0, 1).float()
        values[:, owners, columns] = value[places].transpose(0, 1).float()
        self.layer += 1
        return packed_attention(pack, query, key, value, options, kernel=self.kernel)

    def advance(self, tokens: Tensor) -> Tensor:
        """Append one token to each row. Returns the rows' new hidden states."""
        for layer, (keys, values) in enumerate(self.own) if self.step % GROWTH == 0 else ():
            self.own[layer] = F.pad(keys, (0, GROWTH)), F.pad(values, (0, 0, 0, GROWTH))
        self.layer, self.biases, self.bags = 0, {}, {}
        positions = self.lengths[self.rows // self.group_size] + self.step
        self.step += 1
        return run_backbone(self.backbone, tokens, positions, self._attend)

    def keep_rows(self, places: Tensor) -> None:
        """Drop every row but those at `places`."""
        self.rows = self.rows[places]
        for layer, (keys, values) in enumerate(self.own):
            self.own[layer] = keys.index_select(1, places), values.index_select(1, places)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        (shared_keys, shared_values), (keys, values) = self.shared[self.layer], self.own[self.layer]
        self.layer += 1
        keys[..., self.step - 1], values[:, :, self.step - 1] = key.transpose(0, 1), value.transpose(0, 1)
        grouped = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
        grouped = grouped.to(torch.float32, memory_format=torch.contiguous_format)
        scores = self._per_prompt(grouped, shared_keys), self._per_row(grouped, keys)[..., : self.step]
        joined, scale = torch.cat(scores, -1), options.scale
        if options.softcap:
            joined, scale = torch.tanh(joined * (scale / options.softcap)), options.softcap
        weights = torch.add(self._bias(options.window), joined, alpha=scale, out=joined).softmax(-1)
        output = self._per_row(weights[..., self.width :], values)
        output += self._per_prompt(weights[..., : self.width], shared_values)
        return output.transpose(0, 1).to(query.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

    def _per_prompt(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply [heads, rows, repeats, n] by its prompt's [heads, n, m], reading each prompt's matrix once."""
        heads, present, repeats, inner = rows.shape
        full = len(self.prompts) * self.group_size
        if present < full:
            rows = rows.new_zeros(heads, full, repeats, inner).index_copy_(1, self.rows, rows)
        stacked = rows.reshape(-1, self.group_size * repeats, inner)
        product = torch.bmm(stacked, shared.flatten(0, 1)).view(heads, full, repeats, -1)
        return product[:, self.rows] if present < full else product

    def _per_row(self, rows: Tensor, own: Tensor) -> Tensor:
        """Multiply [heads, rows, repeats, n] by the first n lines of each row's own matrix."""
        heads, present, repeats, inner = rows.shape
        if rows.device.type not in BAG_DEVICES:
            return rows @ own[:, :, :inner]
        if (shape := (*rows.shape, own.shape[2])) not in self.bags:
            firsts = torch.arange(heads * present).repeat_interleave(repeats) * own.shape[2]
            self.bags[shape] = (firsts[:, None] + torch.arange(inner)).flatten(), torch.arange(len(firsts)) * inner
        lines, starts = self.bags[shape]
        sums = F.embedding_bag(lines, own.flatten(0, 2), starts, mode="sum", per_sample_weights=rows.flatten())
        return sums.view(heads, present, repeats, -1)

    def _bias(self, window: int | None) -> Tensor:
        """Minus infinity at the prompts' padding, and outside the window."""
        if window not in self.biases:
            end = self.width + self.step
            first = (self.width - self.lengths[self.rows // self.group_size]).clamp(min=end - (window or end))
            hidden = torch.arange(end, device=self.device) < first[:, None, None]
            self.biases[window] = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
        return self.biases[window]
