"""The model of `crnn.py` in `torch.nn`."""

from torch import Tensor, nn
from torch.nn.utils import rnn

from benchmarks.cases import StockModel
from benchmarks.stock import CRNN_LAYERS, CRNN_STATE


class CRNN(nn.Module):
    """From `(N, 32, width)` to `(width // 4, N, classes)`. Given `steps`, it packs sequences."""

    def __init__(self, case: StockModel) -> None:
        super().__init__()
        layers, inputs = list[nn.Module](), 1
        for width, is_normed, pool in CRNN_LAYERS:
            layers += [nn.Conv2d(inputs, width, 3, 1, 1), *[nn.BatchNorm2d(width)] * is_normed]
            layers += [nn.ReLU(inplace=True), *([nn.MaxPool2d(pool[::-1])] if pool else [])]
            inputs = width
        self.features = nn.Sequential(*layers, nn.Conv2d(inputs, 512, (2, 1)), nn.ReLU())
        sizes = (512, CRNN_STATE), (CRNN_STATE, case.output[-1])
        self.lstms = nn.ModuleList(nn.LSTM(n, CRNN_STATE, bidirectional=True) for n, _ in sizes)
        self.heads = nn.ModuleList(nn.Linear(2 * CRNN_STATE, n) for _, n in sizes)
        # Flax's cell has one bias, not two.
        for name, parameter in self.lstms.named_parameters():
            parameter.requires_grad_("bias_ih" not in name)

    def forward(self, x: Tensor, steps: Tensor | None = None) -> Tensor:
        x = self.features(x[:, None]).squeeze(2).permute(2, 0, 1)
        for lstm, head in zip(self.lstms, self.heads, strict=True):
            if steps is None:
                x = head(lstm(x)[0])
            else:
                y, _ = lstm(rnn.pack_padded_sequence(x, steps, enforce_sorted=False))
                x = rnn.pad_packed_sequence(y._replace(data=head(y.data)))[0]
        return x
