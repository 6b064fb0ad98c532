#!/usr/bin/env python3
"""Small models that people really train, for torch_peer.py's timing.

    zoo.py MODEL[,MODEL...] DEVICE PRECISION[,PRECISION...] MODE[,MODE...] [BATCH]

The arguments are torch_peer.py's. BATCH defaults to each model's usual one. Attention is PyTorch's fused kernel.
Memory figures are exact only for the first case of a process.
"""
import gc
import json
import sys
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn
from torch_peer import MIB, median_ms, step_of

Sequential = nn.Sequential
CIFAR = (3, 32, 32)


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return Sequential(layer, nn.BatchNorm2d(outputs))


def conv_relu(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(inplace=True))


def classifier(layers: list[nn.Module], width: int) -> nn.Module:
    return Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Residual(nn.Module):
    def __init__(self, *body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = Sequential(*body), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.causal = heads, causal

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def transformer(depth: int, width: int, heads: int, causal: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [Residual(nn.LayerNorm(width), Attention(width, heads, causal)),
                   Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))]
    return Sequential(*layers, nn.LayerNorm(width))


class Gpt(nn.Module):
    """Characters in, the next character out, at each of 128 places."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(65, 128), nn.Parameter(0.02 * torch.randn(128, 128))
        self.body = Sequential(transformer(4, 128, 4, True), nn.Linear(128, 65))

    def forward(self, ids: Tensor) -> Tensor:
        return self.body(self.tokens(ids) + self.places).flatten(0, 1)


class Lstm(nn.Module):
    """The same task as Gpt's."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.body = nn.Embedding(65, 128), nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 65)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(self.tokens(ids))[0]).flatten(0, 1)


class Level(nn.Module):
    """One level of a U-Net: down, through the levels below, up, and joined with its input."""

    def __init__(self, width: int, *below: nn.Module) -> None:
        super().__init__()
        self.detour = Sequential(nn.MaxPool2d(2), conv_relu(width, 2 * width), *below,
                                 nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.join = conv_relu(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(torch.cat([x, self.detour(x)], 1))


def unet() -> nn.Module:
    """A class for each pixel."""
    return Sequential(conv_relu(3, 32), Level(32, Level(64, Level(128))), nn.Conv2d(32, 10, 1))


def dropnet() -> nn.Module:
    """The usual first MNIST network: two unpadded convolutions, one pooling, and dropout."""
    return Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.Conv2d(32, 64, 3), nn.ReLU(True), nn.MaxPool2d(2),
                      nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(True), nn.Dropout(0.5),
                      nn.Linear(128, 10))


def vgg() -> nn.Module:
    stages = [(3, 64), (64, 128), (128, 256)]
    return classifier([Sequential(conv_relu(a, b), conv_relu(b, b), nn.MaxPool2d(2)) for a, b in stages], 256)


def resnet9() -> nn.Module:
    def pair(width: int) -> nn.Module:
        return Residual(conv_relu(width, width), conv_relu(width, width))

    return Sequential(conv_relu(3, 64), conv_relu(64, 128), nn.MaxPool2d(2), pair(128), conv_relu(128, 256),
                      nn.MaxPool2d(2), conv_relu(256, 512), nn.MaxPool2d(2), pair(512), nn.MaxPool2d(4), nn.Flatten(),
                      nn.Linear(512, 10))


def basic_blocks(inputs: int, widths: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for outputs in widths:
        shortcut = conv(inputs, outputs, 1, 2) if outputs != inputs else None
        block = Residual(conv_relu(inputs, outputs, outputs // inputs), conv(outputs, outputs, 3), shortcut=shortcut)
        layers += [block, nn.ReLU(inplace=True)]
        inputs = outputs
    return layers


def resnet20() -> nn.Module:
    return classifier([conv_relu(3, 16), *basic_blocks(16, [16] * 3 + [32] * 3 + [64] * 3)], 64)


def resnet18() -> nn.Module:
    stem = [conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return classifier([*stem, *basic_blocks(64, [64, 64, 128, 128, 256, 256, 512, 512])], 512)


def mobilenet() -> nn.Module:
    layers, inputs = [conv(3, 16, 3, 2), nn.ReLU6(True)], 16
    for outputs, stride in [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (96, 1), (96, 1)]:
        wide = 6 * inputs
        body = [conv(inputs, wide, 1), nn.ReLU6(True), conv(wide, wide, 3, stride, wide), nn.ReLU6(True),
                conv(wide, outputs, 1)]
        layers.append(Residual(*body) if inputs == outputs else Sequential(*body))
        inputs = outputs
    return classifier(layers, 96)


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def convmixer() -> nn.Module:
    def activated(layer: nn.Module) -> nn.Module:
        return Sequential(layer, nn.GELU(), nn.BatchNorm2d(128))

    layers = [activated(nn.Conv2d(3, 128, 2, 2))]
    for _ in range(4):
        layers += [Residual(activated(nn.Conv2d(128, 128, 7, 1, 3, groups=128))), activated(nn.Conv2d(128, 128, 1))]
    return classifier(layers, 128)


def inception() -> nn.Module:
    def unit(inputs: int, outputs: int, size: int) -> nn.Module:
        return Sequential(conv(inputs, outputs, size), nn.ReLU(inplace=True))

    def block(inputs: int, width: int) -> nn.Module:
        narrowed = [Sequential(unit(inputs, width // 2, 1), unit(width // 2, width, size)) for size in (3, 5)]
        return Branches([unit(inputs, width, 1), *narrowed, Sequential(nn.MaxPool2d(3, 1, 1), unit(inputs, width, 1))])

    halve = nn.MaxPool2d(3, 2, 1)
    return classifier([conv_relu(3, 48), block(48, 24), halve, block(96, 40), halve, block(160, 56)], 224)


def densenet() -> nn.Module:
    def unit(inputs: int, outputs: int, size: int) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)
        return Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), layer)

    layers: list[nn.Module] = [nn.Conv2d(3, 24, 3, 1, 1)]
    width = 24
    for _ in range(3):
        for _ in range(4):
            layers.append(Branches([nn.Identity(), Sequential(unit(width, 48, 1), unit(48, 12, 3))]))
            width += 12
        layers += [unit(width, width // 2, 1), nn.AvgPool2d(2)]
        width //= 2
    return classifier(layers, width)


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 96, 4, 4), nn.Parameter(0.02 * torch.randn(64, 96))
        self.body, self.head = Sequential(), nn.Linear(96, 10)
        for _ in range(4):
            self.body.append(Residual(nn.LayerNorm(96), Attention(96, 3, False)))
            self.body.append(Residual(nn.LayerNorm(96), nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.patches(x).flatten(2).transpose(1, 2) + self.places).mean(1))


class Unrolled(nn.Module):
    """An LSTM written from tensor operations, a position at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(65, 96), nn.Linear(192, 65)
        self.input, self.hidden = nn.Linear(96, 768), nn.Linear(192, 768)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = memory = torch.zeros(len(ids), 192, device=ids.device)
        outputs = []
        for inputs in self.input(self.tokens(ids)).unbind(1):
            write, keep, new, show = (inputs + self.hidden(hidden)).chunk(4, 1)
            memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
            hidden = show.sigmoid() * memory.tanh()
            outputs.append(hidden)
        return self.head(torch.stack(outputs, 1)).flatten(0, 1)


# The model, one sample's shape, and the usual batch size.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "dropnet": (dropnet, (1, 28, 28), 100),
    "vgg": (vgg, CIFAR, 100),
    "resnet9": (resnet9, CIFAR, 512),
    "resnet20": (resnet20, CIFAR, 100),
    "resnet18": (resnet18, (3, 224, 224), 64),
    "mobilenet": (mobilenet, (3, 96, 96), 100),
    "gpt": (Gpt, (128,), 64),
    "lstm": (Lstm, (128,), 64),
    "unet": (unet, (3, 96, 96), 20),
    "convmixer": (convmixer, CIFAR, 100),
    "inception": (inception, CIFAR, 100),
    "densenet": (densenet, CIFAR, 100),
    "vit": (Vit, CIFAR, 100),
    "unrolled": (Unrolled, (128,), 64),
}


def measure(name: str, device: str, precision: str, mode: str, batch: int | None) -> None:
    build, sample, usual = MODELS[name]
    batch, model = batch or usual, build()
    if len(sample) == 1:
        x, y = torch.randint(65, (batch, *sample)), torch.randint(65, (batch * sample[0],))
    else:
        x, y = torch.randn(batch, *sample), torch.randint(10, (batch, *sample[1:]) if name == "unet" else (batch,))
    step = step_of(model, x, y, device, precision, mode)
    row = dict(peer=f"torch {torch.__version__}", model=name, batch=batch, precision=precision, mode=mode,
               parameters=sum(p.numel() for p in model.parameters()))
    sync = torch.cuda.synchronize if device == "cuda" else lambda: None
    row["step_ms"] = round(median_ms(step, sync, blocks=7 if device == "cuda" else 3), 4)
    if device == "cuda":
        row["allocated_mib"] = round(torch.cuda.max_memory_allocated() / MIB)
    print(json.dumps(row), flush=True)


def main() -> None:
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    names, device, precisions, modes = sys.argv[1:5]
    for name, precision, mode in product(names.split(","), precisions.split(","), modes.split(",")):
        measure(name, device, precision, mode, int(sys.argv[5]) if sys.argv[5:] else None)
        torch.compiler.reset()  # or it would stop compiling after a few models
        gc.collect()


if __name__ == "__main__":
    main()
