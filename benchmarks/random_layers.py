"""Seeded random convolutions of the kinds and sizes that real networks hold."""

import dataclasses
import math
from typing import Any

import numpy as np

from benchmarks.cases import Conv

# Operations in a training step: long enough to time, and short enough to time hundreds.
MIN_WORK, MAX_WORK = 2e7, 2e9
MAX_VALUES = 4e6

_WIDTHS = (16, 24, 32, 40, 48, 64, 64, 80, 96, 112, 128, 128, 160, 192, 256, 256, 320, 384, 512)
_SIDES = (4, 5, 6, 7, 8, 10, 13, 14, 16, 19, 20, 26, 28, 32, 38, 40, 56, 64, 75, 96, 112, 160, 224)
_KINDS = ["3x3", "1x1"] * 2 + ["strided", "depthwise", "grouped", "stem", "narrow", "wide_window"]
_KINDS += ["dilated", "1d", "3d"]


def _draw(rng: np.random.Generator, kind: str) -> Conv:
    def one_of(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    side, cin, cout = one_of(*_SIDES), one_of(*_WIDTHS), one_of(*_WIDTHS)
    size = [side, one_of(side, side, side * 4 // 3)]
    kernel, stride, dilation, groups = 3, 1, 1, 1
    match kind:
        case "1x1":
            kernel, stride, cout = 1, one_of(1, 1, 1, 2), cout * one_of(1, 1, 4)
        case "strided":
            kernel, stride = one_of(2, 3, 3, 3, 4, 5), 2
        case "depthwise":
            groups, cout = cin, cin * one_of(1, 1, 1, 1, 2)
            kernel, stride = one_of(3, 3, 5, 7), one_of(1, 1, 2)
        case "grouped":
            groups, stride = one_of(2, 4, 8, 16, 32), one_of(1, 1, 2)
            cin = cout = groups * one_of(4, 8, 8, 12, 16, 24, 32, 48)
        case "stem":
            cin, cout = one_of(1, 3, 3, 3, 4), one_of(16, 24, 32, 64, 96)
            kernel, stride = one_of((3, 1), (3, 2), (4, 4), (5, 1), (7, 2), (8, 4), (11, 4))
        case "narrow":
            cin, cout = one_of(1, 2, 3, 4, 6, 8, 12, 16, 32), one_of(1, 2, 3, 4, 6, 8, 12)
            kernel, stride = one_of(1, 3, 3, 5), one_of(1, 1, 1, 2)
        case "wide_window":
            kernel = one_of(4, 5, 5, 7)
        case "dilated":
            dilation = one_of(2, 2, 4, 6, 12)
        case "1d":
            size, kernel, stride = [math.prod(size)], one_of(3, 5, 9, 15, 31), one_of(1, 1, 2)
            groups, cout = one_of((1, cout), (1, cout), (cin, cin))
        case "3d":
            size, stride = [one_of(4, 8, 16), *size], one_of(1, 1, 2)
    pad = one_of(1, 1, 1, 0) * ((kernel - 1) * dilation // 2)
    batch = one_of(1, 2, 4, 8, 16, 32, 64)
    return Conv("", batch, size, cin, cout, kernel, stride, pad, dilation, groups, tag=kind)


def _is_usual(case: Conv) -> bool:
    if min(case.output_size) < 1 or max(map(math.prod, case.shapes)) > MAX_VALUES:
        return False
    return MIN_WORK <= case.work()[0] <= MAX_WORK


def random_layers(count: int, seed: int) -> list[Conv]:
    rng, layers = np.random.default_rng(seed), []
    for index in range(count):
        while not _is_usual(case := _draw(rng, _KINDS[index % len(_KINDS)])):
            pass
        layers.append(dataclasses.replace(case, name=f"{index}_{case.tag}"))
    return layers
