"""The network for tables: periodic embeddings, and several heads on shared weights as in TabM."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, pad, silu

from torchens.core.component import Component

_FREQUENCIES = 8
_WAVE_HEIGHT = 0.15  # At first, so that plain trends are learned before ripples.
_MOST_WAVES = 512  # Wide tables get fewer frequencies for each number.
_MOST_FREQUENCY = 0.7  # At first, in turns over the middle half of a column.


class TableNet(Component):
    """Each head scales the inputs in its own way and has its own last layer.

    In training a row visits one head, so a step costs no more than a plain network's. A prediction
    is the mean over all the heads. A category's embedding is its flag's column of the first layer.
    """

    n_layers: int
    gives_logits: bool

    frequencies: Tensor  # (numbers, waves), as are the phases
    phases: Tensor
    views: Tensor  # (heads, inputs and waves)
    last_weights: Tensor  # (heads, hidden, outputs)
    last_biases: Tensor

    @classmethod
    def of(
        cls, sizes: list[int], n_numbers: int, n_heads: int, gives_logits: bool, seed: int
    ) -> Self:
        """`sizes` are those of the input, whose numbers come first, each layer, and the output."""
        net, generator = cls(), torch.Generator().manual_seed(seed)

        def uniform(reach: float, *shape: int) -> nn.Parameter:
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            return nn.Parameter(values.uniform_(-reach, reach, generator=generator))

        n_waves = min(_FREQUENCIES, _MOST_WAVES // max(1, n_numbers))
        widths = [sizes[0] + n_numbers * n_waves, *sizes[1:-1]]
        net.n_layers, net.gives_logits = len(widths) - 1, gives_logits
        net.frequencies = uniform(_MOST_FREQUENCY, n_numbers, n_waves)
        net.phases = uniform(math.pi, n_numbers, n_waves)
        signs = uniform(1, n_heads, widths[0]).detach().sign()
        signs[:, sizes[0] :] *= _WAVE_HEIGHT
        net.views = nn.Parameter(signs)
        for layer in range(net.n_layers):
            reach = max(1, widths[layer]) ** -0.5
            setattr(net, f"weight_{layer}", uniform(reach, widths[layer + 1], widths[layer]))
            setattr(net, f"bias_{layer}", uniform(reach, widths[layer + 1]))
        net.last_weights = uniform(max(1, widths[-1]) ** -0.5, n_heads, widths[-1], sizes[-1])
        net.last_biases = uniform(0, n_heads, 1, sizes[-1])
        return net

    def forward(self, x: Tensor) -> Tensor:
        """`x` may be a sparse tensor, of which a wide network visits only the stored cells."""
        n_rows = x.shape[0]
        skips_zeros = x.is_sparse and self.n_layers > 0 and self.frequencies.numel() == 0
        if skips_zeros:
            x = silu(self._first_sums(x.coalesce()))
        else:
            x = self._viewed(x.to_dense() if x.is_sparse else x)
        for layer in range(skips_zeros, self.n_layers):
            x = silu(linear(x, getattr(self, f"weight_{layer}"), getattr(self, f"bias_{layer}")))
        outputs = torch.baddbmm(self.last_biases, x, self.last_weights)
        if self.training:
            return outputs.flatten(0, 1)[:n_rows]
        outputs = outputs.double()
        return outputs.log_softmax(-1).logsumexp(0) if self.gives_logits else outputs.mean(0)

    def _viewed(self, x: Tensor) -> Tensor:
        """What each head sees of its rows: (heads, rows, inputs and waves)."""
        n_rows, n_heads = x.shape[0], self.views.shape[0]
        numbers = x[:, : self.frequencies.shape[0], None]
        waves = torch.addcmul(self.phases, numbers, 2 * math.pi * self.frequencies).cos()
        x = torch.cat([x, waves.flatten(1)], 1)
        if self.training:
            x = pad(x, (0, 0, 0, -n_rows % n_heads)).unflatten(0, (n_heads, -1))
        return x * self.views[:, None]

    def _first_sums(self, x: Tensor) -> Tensor:
        """The first linear layer of `_viewed`, for sparse rows."""
        (rows, columns), (n_heads, width) = x.indices(), self.views.shape
        used, places = columns.unique(return_inverse=True)
        weights = self.weight_0.index_select(1, used).T.contiguous()
        share = math.ceil(len(x) / n_heads) if self.training else len(x)
        n_bags = share * n_heads if self.training else share
        starts = torch.searchsorted(rows, torch.arange(n_bags, device=x.device))

        def sums(heads: Tensor | int) -> Tensor:
            # Unlike indexing, this sums its gradient in one order for any number of threads.
            amounts = x.values() * self.views.flatten().index_select(0, heads * width + columns)
            return embedding_bag(places, weights, starts, mode="sum", per_sample_weights=amounts)

        parts = [sums(rows // share)] if self.training else list(map(sums, range(n_heads)))
        return torch.cat(parts).unflatten(0, (n_heads, share)) + self.bias_0
