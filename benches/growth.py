#!/usr/bin/env python3
"""Time and peak resident memory of whole commands on the CPU, at a usual size and at ten times it, along each axis.

It prints the table of docs/memory.md. It needs Linux, and about 2 GiB of memory and of temporary disk.
"""
import argparse
import os
import random
import re
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from programs import built_program

MIB = 1 << 20
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": MIB, "GiB": 1 << 30}
CPU = "--device cpu --threads 2"
PIECE = 10_000


@dataclass(frozen=True)
class Case:
    width: int = 16
    blocks: int = 1
    has_norm: bool = False
    classes: int = 3
    train: int = 20
    test: int = 20
    options: str = "--epochs 2"


def cases(times: int) -> Iterator[tuple[str, Case, list[str]]]:
    """Each axis, its case at this many times the usual size, and the commands to run."""
    every = ["train", "resume", "evaluate", "predict"]
    yield "1 million weights", Case(width=round(1000 * times**0.5), blocks=2), [*every, "export"]
    yield "1,000 classes", Case(classes=1000 * times, train=20_000, test=20_000, options="--steps 2"), every
    yield "100,000 samples", Case(train=100_000 * times, test=20_000 * times, options="--epochs 1"), every
    yield "300 epochs", Case(options=f"--epochs {300 * times}"), ["train"]
    yield "100 layers", Case(blocks=50 * times), ["train"]
    yield "100 layers, with batch norm", Case(blocks=25 * times, has_norm=True, train=200), ["refuse", "meet"]


def prepare(case: Case, folder: Path) -> None:
    linear = f"{{ type = 'linear', out_features = {case.width} }},"
    block = f"{linear} {{ type = 'relu' }},"
    body = block * case.blocks
    if case.has_norm:
        # Without shortcuts, the gradients of so many norms overflow.
        body = linear + f"{{ type = 'residual', layers = [{{ type = 'batch_norm' }}, {block}] }}," * case.blocks
    head = f"{{ type = 'linear', out_features = {case.classes} }}"
    (folder / "model.toml").write_text(f"input = [1, 8, 8]\nlayers = [{{ type = 'flatten' }}, {body}{head}]")
    (folder / "data").mkdir()
    noise = random.Random(0)
    for split, count in [("train", case.train), ("t10k", case.test)]:
        with open(folder / f"data/{split}-images-idx3-ubyte", "wb") as images, \
                open(folder / f"data/{split}-labels-idx1-ubyte", "wb") as labels:
            images.write(struct.pack(">4B3I", 0, 0, 8, 3, count, 8, 8))
            labels.write(struct.pack(">4BI", 0, 0, 12, 1, count))
            # In pieces, since a child's peak starts from this process's.
            for start in range(0, count, PIECE):
                samples = range(start, min(count, start + PIECE))
                images.write(noise.randbytes(64 * len(samples)))
                labels.write(b"".join(struct.pack(">I", sample % case.classes) for sample in samples))


def run(program: Path, arguments: str, folder: Path, must_fail: bool) -> tuple[float, int, str]:
    """Seconds, peak resident bytes and standard error."""
    with open(folder / "notes", "w") as notes:
        began = time.perf_counter()
        child = subprocess.Popen([program, *arguments.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=notes)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
    text = (folder / "notes").read_text()
    if bool(status) != must_fail:
        raise SystemExit(f"tare {arguments}\n{text}")
    return seconds, usage.ru_maxrss << 10, text


def measure(program: Path, case: Case, commands: list[str]) -> Iterator[dict[str, float]]:
    train = f"train --model model.toml --data data {case.options} {CPU} --out run"
    needed = ""
    with tempfile.TemporaryDirectory() as name:
        prepare(case, Path(name))
        for command in commands:
            arguments = {
                "train": train,
                "resume": f"train --resume --out run --epochs 3 --steps {3 if case.classes > 3 else case.train}",
                "export": "export --checkpoint run --onnx model.onnx",
                "refuse": f"{train} --memory-budget 64KiB",
                "meet": f"{train} --memory-budget {needed}",
            }.get(command, f"{command} --checkpoint run data {CPU}")
            seconds, resident, notes = run(program, arguments, Path(name), command == "refuse")
            needed = "".join(re.findall(r"\((\d+) bytes\)", notes))
            sizes = re.findall(r"([\d.]+) (\w+) (?:of memory|more on the host)", notes)
            reported = sum(float(number) * UNITS[unit] for number, unit in sizes)
            yield {"seconds": seconds, "resident_mib": resident / MIB, "reported_mib": reported / MIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tare", type=Path, help="the program [default: a release build]")
    parser.add_argument("--only", default="", help="the axes whose names have this text")
    options = parser.parse_args()
    program = (options.tare or built_program("tare", "tare")).resolve()
    print("| Usual size | Command | Seconds | At ten times | Resident (reported) MiB | At ten times |")
    print("|---" * 6 + "|")
    for (axis, usual, commands), (_, large, _) in zip(cases(1), cases(10)):
        if options.only in axis:
            for command, *pair in zip(commands, *(list(measure(program, case, commands)) for case in (usual, large))):
                times = [f"{it['seconds']:.2f}" for it in pair]
                sizes = [f"{it['resident_mib']:.0f} ({it['reported_mib']:.0f})".removesuffix(" (0)") for it in pair]
                print("| " + " | ".join([axis, command, *times, *sizes]) + " |", flush=True)


if __name__ == "__main__":
    main()
