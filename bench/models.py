"""The sets of tensors that the benchmark steps."""

import math
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    name: str
    shapes: tuple[Shape, ...]
    warmup: int
    steps: int
    """Timed steps of a contestant whose steps are all alike."""
    durable_steps: int
    """Timed steps of a durable `sgd` session: a whole number of the server's default snapshot intervals."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


def _resnet18() -> tuple[Shape, ...]:
    def convolution(out: int, into: int, kernel: int) -> list[Shape]:
        return [(out, into, kernel, kernel), (out,), (out,)]  # With its BatchNorm's weight and bias.

    shapes, into = convolution(64, 3, 7), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += convolution(width, into, 3) + convolution(width, width, 3)
        if width != into:
            shapes += convolution(width, into, 1)
        into = width
    return (*shapes, (1000, 512), (1000,))


def _distilgpt2() -> tuple[Shape, ...]:
    def linear(into: int, out: int) -> list[Shape]:
        return [(into, out), (out,)]

    width = 768
    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return ((50257, width), (1024, width), *(attention + feed_forward) * 6, *norm)


def _blocks(width: int, layers: int, tokens: int) -> tuple[Shape, ...]:
    """A transformer's embedding and layers."""
    matrices = ((3 * width, width), (width, width), (4 * width, width), (width, 4 * width))
    layer = [shape for matrix in matrices for shape in (matrix, matrix[:1])] + [(width,)] * 4
    return ((tokens, width), *layer * layers)


K1 = Model("1k", ((1_000,),), 200, 1000, 4096)
M1 = Model("1M", ((1_000_000,),), 20, 100, 402)
M5 = Model("5M", ((5_000_000,),), 3, 6, 14)
M10 = Model("10M", ((10_000_000,),), 1, 2, 2)
M25 = Model("25M", ((25_000_000,),), 4, 8, 24)
M25_SPLIT = Model("25M as 1,000 tensors", ((25_000,),) * 1000, 4, 8, 24)
M250 = Model("250M", ((250_000_000,),), 3, 3, 8)
HUGE = Model("2.01 GiB tensor", ((540_000_000,),), 2, 1, 1)
RESNET18 = Model("ResNet-18", _resnet18(), 4, 12, 24)
DISTILGPT2 = Model("distilgpt2", _distilgpt2(), 3, 4, 16)
# Their counts are of saves.
BLOCKS_1M = Model("1M", _blocks(128, 4, 1_600), 1, 9, 0)
BLOCKS_23M = Model("23M", _blocks(512, 6, 8_000), 0, 7, 0)
BLOCKS_250M = Model("250M", _blocks(1024, 18, 22_700), 0, 2, 0)

# The counts that torchvision and Transformers report.
assert (len(RESNET18.shapes), RESNET18.size) == (62, 11_689_512)
assert (len(DISTILGPT2.shapes), DISTILGPT2.size) == (76, 81_912_576)
