#!/usr/bin/env python3
"""Print a Markdown table of where each zoo network's GPU time goes, beside its limits in arithmetic and in bytes moved.

Nsight Compute times the kernels of one step, one at a time. The arithmetic is three times that of the forward pass,
as PyTorch counts it.
"""
import argparse
import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parent / "peers"))
from zoo import MODELS

# The first kind with a word in the kernel's name takes it.
KINDS = {
    "Weight gradients": ["correlate", "depthwise_gradient", "add_shares"],
    "Other products": ["convolve", "depthwise", "dense", "nvjet", "gemm", "cublas", "attend", "_gradients", "recur"],
    "Expressions": ["expression", "join_spreads", "transpose"],
    "The rest": [""],
}
# Measured on an H100, which has the same processor as an H200.
TERAFLOPS = {"tf32": 410, "bf16": 786}


def gigaflops(name: str) -> float:
    build, sample, batch = MODELS[name]
    with torch.device("meta"):
        model = build()
        x = torch.zeros(batch, *sample, dtype=torch.long if len(sample) == 1 else torch.float)
        with FlopCounterMode(display=False) as counter:
            model(x)
    return 3 * counter.get_total_flops() / 1e9


def profile(zoo: Path, name: str, precision: str) -> tuple[Counter[str], int]:
    """The nanoseconds of each kind of kernel, and the bytes that all move to and from device memory."""
    command = ["ncu", "--graph-profiling", "node", "--clock-control", "none", "--cache-control", "none", "--csv",
               "--print-units", "base", "--metrics", "gpu__time_duration.sum,dram__bytes.sum",
               str(zoo.resolve()), "step", name, "cuda", precision]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    times: Counter[str] = Counter()
    moved = 0
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        value = round(float(row["Metric Value"].replace(",", "")))
        if row["Metric Name"] == "dram__bytes.sum":
            moved += value
        else:
            times[next(kind for kind, words in KINDS.items() if any(w in row["Kernel Name"] for w in words))] += value
    return times, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="the program built from zoo/")
    parser.add_argument("bandwidth", type=float, help="the card's, in TB/s")
    parser.add_argument("--precision", choices=list(TERAFLOPS), default="bf16")
    options = parser.parse_args()
    columns = ["Model", "Kernels, ms", *KINDS, "GFLOP", "At the limit, ms", "MB moved", "At the limit, ms"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name in MODELS:
        times, moved = profile(options.zoo, name, options.precision)
        total, work = times.total(), gigaflops(name)
        shares = [f"{times[kind] / total:.0%}" for kind in KINDS]
        arithmetic = [f"{work:.0f}", f"{work / TERAFLOPS[options.precision]:.2f}"]
        memory = [f"{moved / 1e6:.0f}", f"{moved / options.bandwidth / 1e9:.2f}"]
        print(f"| {' | '.join([name, f'{total / 1e6:.2f}', *shares, *arithmetic, *memory])} |", flush=True)


if __name__ == "__main__":
    main()
