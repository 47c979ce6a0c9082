"""The models of `transformers.py` in `torch.nn`, on `scaled_dot_product_attention`.

Their inputs and outputs have the channels second, as views where that is not their own order.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.cases import StockModel


class SelfAttention(nn.Module):
    """With one projection for the query, the key and the value, as is fastest here."""

    def __init__(self, width: int, heads: int, is_causal: bool = False) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = self.project(x).split(width, -1)
        q, k, v = (a.view(batch, length, self.heads, -1).transpose(1, 2) for a in projected)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


class Branch(nn.Module):
    """Adds `share` of the layers' output, on a normalised input, to that input."""

    def __init__(self, width: int, *layers: nn.Module, share: float = 1) -> None:
        super().__init__()
        self.body, self.share = nn.Sequential(nn.LayerNorm(width), *layers), share

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.body(x), alpha=self.share)


class Positions(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table[: x.shape[1]]


class Swap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


def _feed_forward(width: int, activation: nn.Module, share: float = 1) -> nn.Module:
    layers = nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width)
    return Branch(width, *layers, share=share)


def _encoder(case: StockModel, depth: int, length: int, is_causal: bool = False) -> nn.Module:
    layers: list[nn.Module] = [Positions(length, 384)]
    for _ in range(1 if case.shallow else depth):
        layers += [Branch(384, SelfAttention(384, 6, is_causal)), _feed_forward(384, nn.GELU())]
    return nn.Sequential(*layers, nn.LayerNorm(384))


class ViT(nn.Module):
    def __init__(self, case: StockModel) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 384, 16, 16), nn.Linear(384, 1000)
        self.token = nn.Parameter(torch.randn(1, 1, 384))
        self.encoder = _encoder(case, 12, case.positions or 1 + (case.sample[0] // 16) ** 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], 1, -1), x], 1)
        return self.head(self.encoder(x)[:, 0])


def whisper_encoder(case: StockModel) -> nn.Module:
    stem = nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU()
    return nn.Sequential(*stem, Swap(), _encoder(case, 4, case.output[0]), Swap())


class _Depthwise(nn.Module):
    """With its batch norm, as an image one pixel high: only images run channels last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, (1, 31), padding=(0, 15), groups=width, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x[:, None].permute(0, 3, 1, 2))).permute(0, 2, 3, 1).squeeze(1)


def conformer(case: StockModel) -> nn.Module:
    layers = [Swap(), nn.Linear(80, 256), Positions(case.positions or case.sample[0], 256)]
    for _ in range(1 if case.shallow else 4):
        convolving = nn.Linear(256, 512), nn.GLU(), _Depthwise(256), nn.SiLU(), nn.Linear(256, 256)
        layers += [_feed_forward(256, nn.SiLU(), 0.5), Branch(256, SelfAttention(256, 4))]
        layers += [Branch(256, *convolving), _feed_forward(256, nn.SiLU(), 0.5), nn.LayerNorm(256)]
    return nn.Sequential(*layers, Swap())


def gpt(case: StockModel) -> nn.Module:
    length, vocabulary = case.output
    blocks = _encoder(case, 6, length, is_causal=True)
    head = nn.Linear(384, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, 384), blocks, head, Swap())
