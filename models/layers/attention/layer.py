"""Scaled dot-product attention between cells. The convolutions before it make its three maps."""

import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, heads: int, key_size: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, key_size**-0.5

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query, key, value = map(self._by_head, (queries, keys, values))
        mixed = F.scaled_dot_product_attention(query, key, value, scale=self.scale)
        return mixed.transpose(2, 3).reshape(values.shape)

    def _by_head(self, x: Tensor) -> Tensor:
        """(batch, heads, cells, channels of one head)."""
        batch, channels, rows, columns = x.shape
        return x.reshape(batch, self.heads, channels // self.heads, rows * columns).transpose(2, 3)
