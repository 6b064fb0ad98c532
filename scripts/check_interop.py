#!/usr/bin/env python3
"""Check tare's weights and ONNX files against PyTorch and ONNX Runtime.

Needs torch, numpy, safetensors, onnx and onnxruntime. Prints the largest difference of each comparison, and fails if
one is past its limit.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FIXTURES = Path(__file__).resolve().parent.parent / "tests/cli/fixtures"


class Twin:
    """A PyTorch model, and what tare calls the same model."""

    def __init__(self, name: str, module: nn.Module, shape: list[int], mean: list[float], std: list[float]) -> None:
        self.name, self.module, self.shape = name, module.eval(), shape
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def logits(self, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            return self.module((pixels - self.mean) / self.std)


def global_pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def every_layer() -> Twin:
    module = nn.Sequential(
        nn.Conv2d(3, 6, (2, 4), padding="same", dilation=(3, 1)),
        nn.BatchNorm2d(6, eps=1e-3, momentum=0.2),
        nn.LeakyReLU(0.1),
        nn.MaxPool2d((3, 2), (2, 1), (1, 0)),
        nn.Conv2d(6, 8, 3, (1, 2), (2, 1), groups=2, bias=False),
        nn.GELU(),
        nn.AvgPool2d((2, 3), 1, 1),
        nn.Linear(5, 4),
        nn.LayerNorm(4),
        nn.SiLU(),
        global_pool(),
        nn.Flatten(),
        nn.Linear(8, 12, bias=False),
        nn.BatchNorm1d(12),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.LayerNorm(12, eps=1e-4),
        nn.ReLU(),
        nn.Sigmoid(),
        nn.Linear(12, 5),
    )
    # Neither the norms' weights nor their running statistics may keep values that would hide a mistake.
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    for _ in range(30):
        module(torch.randn(8, 3, 13, 11))
    return Twin(str(FIXTURES / "every_layer.toml"), module, [3, 13, 11], [0.5, 0.4, 0.3], [0.2, 0.25, 0.3])


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18(weights: Path) -> Twin:
    parts: OrderedDict[str, nn.Module] = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False))
    parts.update(bn1=nn.BatchNorm2d(64), relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        parts[f"layer{stage}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    parts.update(avgpool=global_pool(), fc=nn.Linear(512, 1000))
    module = nn.Sequential(parts)
    module.load_state_dict(load_file(weights), strict=True)
    return Twin("resnet18", module, [3, 224, 224], [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def compare(what: str, ours: Tensor, theirs: Tensor, limit: float) -> None:
    difference = float((ours - theirs).abs().max())
    print(f"{what}: {difference:.1e}")
    if ours.shape != theirs.shape or not difference <= limit:
        raise SystemExit(f"that is past the limit of {limit}")


class Checker:
    """Runs the tare program in a folder."""

    def __init__(self, program: Path, device: str, folder: Path) -> None:
        self.program, self.folder = program.resolve(), folder
        self.hardware = ["--device", device, "--precision", "f32"]

    def tare(self, *arguments: str | Path) -> str:
        command = [self.program, *arguments, "--json"]
        return subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def predict(self, what: str, twin: Twin, checkpoint: list[str | Path], limit: float) -> None:
        pixels = torch.rand(5, *twin.shape)
        np.savez(self.folder / "inputs.npz", x_train=pixels.numpy(), y_train=np.arange(5))
        lines = self.tare("predict", *checkpoint, *self.hardware, "inputs.npz").splitlines()
        compare(what, torch.tensor([json.loads(line)["logits"] for line in lines]), twin.logits(pixels), limit)

    def export(self, what: str, twin: Twin, checkpoint: list[str | Path], limit: float) -> Path:
        path = self.folder / "model.onnx"
        self.tare("export", *checkpoint, "--onnx", path)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        for batch in (1, 2, 7):
            pixels = torch.rand(batch, *twin.shape)
            logits = torch.tensor(session.run(["logits"], {"input": pixels.numpy()})[0])
            compare(f"{what}, ONNX Runtime at batch {batch}", logits, twin.logits(pixels), limit)
        return path

    def both_ways(self, what: str, twin: Twin, weights: Path, limit: float) -> None:
        """PyTorch's weights run in tare; then tare trains them, and the result runs in PyTorch and ONNX Runtime."""
        self.predict(f"{what}, PyTorch's weights", twin, ["--checkpoint", weights, "--model", twin.name], limit)
        outputs = twin.logits(torch.rand(1, *twin.shape)).shape[1]
        labels = np.array([0, 1, 2, outputs - 1])
        np.savez(self.folder / "data.npz", x_train=torch.rand(4, *twin.shape).numpy(), y_train=labels)
        recipe = ["--data", "data.npz", "--batch-size", "4", "--steps", "2", "--lr", "1e-4", *self.hardware]
        self.tare("train", "--model", twin.name, "--init", weights, *recipe, "--out", "run", "--overwrite")
        trained = load_file(self.folder / "run/model.safetensors")
        assert all(trained[name].dtype == value.dtype for name, value in twin.module.state_dict().items())
        twin.module.load_state_dict(trained, strict=True)
        self.predict(f"{what}, tare's weights", twin, ["--checkpoint", "run"], limit)
        self.export(what, twin, ["--checkpoint", "run"], limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the tare program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--resnet18", type=Path, help="model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("--write-fixtures", action="store_true", help="replace those in tests/cli/fixtures/pytorch")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        checker, made, twin = (
            Checker(arguments.program, arguments.device, Path(folder)),
            Path(folder, "made"),
            every_layer(),
        )
        made.mkdir()
        pixels = torch.rand(1, *twin.shape, dtype=torch.float64).round(decimals=2)
        expected = {"input": pixels.flatten().tolist()}
        for kind in ("float16", "bfloat16", "float32"):
            weights, twin = made / f"{kind}.safetensors", every_layer()
            save_file(twin.module.to(getattr(torch, kind)).state_dict(), weights)
            twin.module.float()
            expected[kind] = twin.logits(pixels.float())[0].tolist()
            if kind == "float32":
                exported = checker.export(kind, twin, ["--checkpoint", weights, "--model", twin.name], 1e-5)
                exported.rename(made / "float32.onnx")
            checker.both_ways(f"every layer, {kind}", twin, weights, 1e-5)
        if arguments.resnet18:
            checker.both_ways("resnet18", resnet18(arguments.resnet18), arguments.resnet18.resolve(), 1e-3)
        if arguments.write_fixtures:
            (made / "logits.json").write_text(json.dumps(expected) + "\n")
            shutil.copytree(made, FIXTURES / "pytorch", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
