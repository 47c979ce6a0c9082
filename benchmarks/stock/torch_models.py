"""The stock models in `torch.nn`, layer for layer.

Where JAX's "SAME" pads a strided window at one end, these pad both, for the same output size.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.cases import StockModel
from benchmarks.stock import torch_crnn, torch_transformers


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[assignment]


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.skip = nn.Sequential(*layers), skip or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x))


def _conv(inputs: int, outputs: int, taps: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2)


def _normed(inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _global_mean() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet50(case: StockModel) -> nn.Module:
    layers, inputs = [_normed(3, 64, 7, 2), _relu(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((1, 1) if case.shallow else (3, 4, 6, 3)):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            bottleneck = Residual(
                *(_normed(inputs, width, 1), _relu(), _normed(width, width, 3, stride), _relu()),
                _normed(width, 4 * width, 1),
                skip=None if block else _normed(inputs, 4 * width, 1, stride),
            )
            layers += [bottleneck, _relu()]
            inputs = 4 * width
    return nn.Sequential(*layers, _global_mean(), nn.Linear(inputs, 1000))


def resnet18(case: StockModel) -> nn.Module:
    layers, inputs = [_normed(3, 64, 7, 2), _relu(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((1, 1) if case.shallow else (2,) * 4):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            body = _normed(inputs, width, 3, stride), _relu(), _normed(width, width, 3)
            skip = _normed(inputs, width, 1, stride) if stride > 1 else None
            layers += [Residual(*body, skip=skip), _relu()]
            inputs = width
    return nn.Sequential(*layers, _global_mean(), nn.Linear(inputs, 1000))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            *(_conv(width, squeezed, 1), nn.SiLU(), _conv(squeezed, width, 1), nn.Sigmoid()),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def _drop_samples(rate: float) -> nn.Module:
    return Apply(lambda x: x * functional.dropout(x.new_ones(len(x), 1, 1, 1), rate))


def efficientnet_b0(case: StockModel) -> nn.Module:
    stages = (  # expansion, taps, first stride, output channels, blocks
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
        (6, 3, 1, 320, 1),
    )
    blocks: list[nn.Module] = []
    inputs = 32
    for expansion, taps, stride, outputs, depth in stages:
        for block in range(depth):
            wide = inputs * expansion
            layers = [_normed(inputs, wide, 1), nn.SiLU()] if expansion > 1 else []
            layers += [_normed(wide, wide, taps, 1 if block else stride, wide), nn.SiLU()]
            layers += [SqueezeExcite(wide, inputs // 4), _normed(wide, outputs, 1)]
            dropping = _drop_samples(0.2 * len(blocks) / 16)
            blocks.append(Residual(*layers, dropping) if block else nn.Sequential(*layers))
            inputs = outputs
    stem = Apply(lambda x: x / 255), _normed(3, 32, 3, 2), nn.SiLU()
    if case.shallow:
        return nn.Sequential(*stem, *blocks[:3], _global_mean(), nn.Linear(24, 1000))
    return nn.Sequential(
        *stem,
        *blocks,
        *(_normed(inputs, 1280, 1), nn.SiLU(), _global_mean()),
        *(nn.Dropout(0.2), nn.Linear(1280, 1000)),
    )


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x


def _on_channels(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(
        Apply(lambda x: x.permute(0, 2, 3, 1)), *layers, Apply(lambda x: x.permute(0, 3, 1, 2))
    )


def convnext_t(case: StockModel) -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), _on_channels(nn.LayerNorm(96))]
    for stage, depth in enumerate((1, 1) if case.shallow else (3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            layers += [_on_channels(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(depth):
            dense = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
            layers += [Residual(depthwise, _on_channels(nn.LayerNorm(width), *dense, Scale(width)))]
    return nn.Sequential(*layers, _global_mean(), nn.LayerNorm(width), nn.Linear(width, 1000))


def _preactivated(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), _conv(inputs, outputs))


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, width: int, heads: int = 0) -> None:
        super().__init__()
        self.first, self.second = _preactivated(inputs, width), _preactivated(width, width)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(256, width))
        self.skip = nn.Identity() if inputs == width else _conv(inputs, width, 1)
        self.attention = PixelAttention(width, heads) if heads else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.second(self.first(x) + self.time(time)[..., None, None])
        return self.attention(y + self.skip(x))


class PixelAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.attention = torch_transformers.SelfAttention(width, heads)

    def forward(self, x: Tensor) -> Tensor:
        attended = self.attention(self.norm(x).flatten(2).transpose(1, 2))
        return x + attended.transpose(1, 2).reshape(x.shape)


class DiffusionUNet(nn.Module):
    def __init__(self, case: StockModel, heads: int = 0) -> None:
        super().__init__()
        widths = (64, 128) if case.shallow or heads else (64, 128, 256)

        def block(inputs: int, width: int) -> nn.Module:
            return TimedBlock(inputs, width, heads * (width == widths[-1]))

        self.time = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 256))
        self.down, skips = nn.ModuleList([_conv(3, widths[0])]), [widths[0]]
        for width in widths:
            shrink = [] if width == widths[-1] else [_conv(width, width, 3, 2)]
            self.down += [block(skips[-1], width), *shrink]
            skips += [width] * (1 + len(shrink))
        inputs = widths[-1]
        self.before, self.after = TimedBlock(inputs, inputs), TimedBlock(inputs, inputs)
        self.attention = PixelAttention(inputs, heads or 1)
        self.up = nn.ModuleList()
        for width in reversed(widths):
            self.up += [block(channels + skips.pop(), width) for channels in (inputs, width)]
            if skips:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), _conv(width, width)))
            inputs = width
        self.head = _preactivated(inputs, 3)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * 1e-4 ** (torch.arange(32) / 32)
        time, skips = self.time(torch.cat([angles.sin(), angles.cos()], -1)), []
        for layer in self.down:
            x = layer(x, time) if isinstance(layer, TimedBlock) else layer(x)
            skips.append(x)
        x = self.after(self.attention(self.before(x, time)), time)
        for layer in self.up:
            is_block = isinstance(layer, TimedBlock)
            x = layer(torch.cat([x, skips.pop()], 1), time) if is_block else layer(x)
        return self.head(x)


def quickstart_cnn(_: StockModel) -> nn.Module:
    return nn.Sequential(
        *(_conv(1, 32), _relu(), nn.AvgPool2d(2), _conv(32, 64), _relu(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(7 * 7 * 64, 256), _relu(), nn.Linear(256, 10)),
    )


def impala(case: StockModel) -> nn.Module:
    layers = []
    for inputs, width in ((3, 16), (16, 32), (32, 32)):
        layers += [_conv(inputs, width), nn.MaxPool2d(3, 2, 1)]
        for _ in range(1 if case.shallow else 2):
            layers.append(Residual(nn.ReLU(), _conv(width, width), _relu(), _conv(width, width)))
    head = nn.Flatten(), nn.Linear(8 * 8 * 32, 256), _relu(), nn.Linear(256, 15)
    return nn.Sequential(*layers, _relu(), *head)


def wav2vec2_encoder(_: StockModel) -> nn.Module:
    """On images of one row, since only two dimensions have both layouts."""

    def conv(inputs: int, taps: int, stride: int) -> nn.Module:
        return nn.Conv2d(inputs, 512, (1, taps), (1, stride), bias=False)

    layers = [Apply(lambda x: x[:, :, None]), conv(1, 10, 5), nn.GroupNorm(512, 512), nn.GELU()]
    for taps in (3, 3, 3, 3, 2, 2):
        layers += [conv(512, taps, 2), nn.GELU()]
    return nn.Sequential(*layers, Apply(lambda x: x.squeeze(2)))


def _double_conv(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(_normed(inputs, width, 3), _relu(), _normed(width, width, 3), _relu())


class UNet(nn.Module):
    def __init__(self, case: StockModel) -> None:
        super().__init__()
        widths = (32, 64) if case.shallow else (32, 64, 128, 256)
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths))
        self.up = nn.ModuleList(_double_conv(3 * width, width) for width in widths[-2::-1])
        self.head = _conv(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = functional.interpolate(x, skips[-1].shape[2:], mode="bilinear")
            x = block(torch.cat([skips.pop(), x], 1))
        return self.head(x)


BUILDERS: dict[str, Callable[[StockModel], nn.Module]] = {
    "resnet18": resnet18,
    "resnet50": resnet50,
    "efficientnet_b0": efficientnet_b0,
    "convnext_t": convnext_t,
    "diffusion_unet": DiffusionUNet,
    "quickstart_cnn": quickstart_cnn,
    "impala": impala,
    "wav2vec2_encoder": wav2vec2_encoder,
    "unet": UNet,
    "attention_unet": lambda case: DiffusionUNet(case, heads=4),
    "vit_s": torch_transformers.ViT,
    "whisper_encoder": torch_transformers.whisper_encoder,
    "conformer": torch_transformers.conformer,
    "crnn": torch_crnn.CRNN,
    "gpt": torch_transformers.gpt,
}
