#!/usr/bin/env python3
"""The figures of docs/distributed.md.

`measure` times cnn5 on one rank and on several, of one CPU thread each, with the same whole batch. It needs MPI, and a
quiet core for each rank. `estimate` measures nothing: it works out the zoo's scaling from docs/performance.md.
"""
import argparse
import json
import math
import re
import statistics
import subprocess
from pathlib import Path

from programs import built_program

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 3
# The counts that the test in zoo/models.rs holds the models to.
PARAMETERS = {"dropnet": 1_199_882, "vgg": 1_148_874, "resnet9": 6_573_130, "resnet20": 272_474, "resnet18": 11_181_642,
              "mobilenet": 300_474, "gpt": 826_433, "lstm": 946_625, "unet": 949_002}
BUCKET_BYTES = 4 << 20
# Assumed, for each number of GPUs: the seconds that one sum takes at least, and the bus's bytes a second.
NETWORKS = {8: (30e-6, 300e9), 64: (100e-6, 150e9)}


def step_ms(mpirun: str, ranks: int, program: Path, batch: int) -> float:
    options = f"bench --distributed --model cnn5 --device cpu --threads 1 --batch-size {batch} --json"
    command = [*mpirun.split(), "-n", str(ranks), str(program), *options.split()]
    line = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    if line["ranks"] != ranks:
        raise SystemExit(f"{line['ranks']} ranks ran, not {ranks}")
    return float(line["step_ms"])


def measure(mpirun: str, ranks: int, program: Path, batch: int) -> None:
    # In turns, so that a slow spell of the machine meets both.
    rounds = [[step_ms(mpirun, count, program, batch) for count in (1, ranks)] for _ in range(ROUNDS)]
    one, several = (statistics.median(times) for times in zip(*rounds, strict=True))
    each = ", ".join(f"{alone / together:.2f}" for alone, together in rounds)
    print(f"cnn5, batch {batch}: {one:.0f} ms on 1 rank, {several:.0f} ms on {ranks}; "
          f"speed-up {one / several:.2f} (by round: {each})")


def speed_up(gpus: int, milliseconds: float, gradient_bytes: int) -> float:
    latency, bandwidth = NETWORKS[gpus]
    sums = math.ceil(gradient_bytes / BUCKET_BYTES) * latency + 2 * (gpus - 1) / gpus * gradient_bytes / bandwidth
    return gpus * milliseconds / (milliseconds + 1e3 * sums)


def estimate() -> None:
    zoo = (ROOT / "docs/performance.md").read_text().split("### The zoo")[1]
    print("| Model | Batch on each GPU | Step, ms | Gradients, MiB | On 8 GPUs | On 64 |\n|---|---|---|---|---|---|")
    for model, parameters in PARAMETERS.items():
        row = re.search(rf"^\| {model} \| (\d+) \| ([\d.]+) / ([\d.]+) \|", zoo, re.MULTILINE)
        if row is None:
            raise SystemExit(f"docs/performance.md has no times for {model}")
        batch, *times = row.groups()
        gains = [" / ".join(f"{speed_up(gpus, float(ms), 4 * parameters):.1f}" for ms in times) for gpus in NETWORKS]
        print(f"| {model} | {batch} | {' / '.join(times)} | {4 * parameters / 2**20:.1f} | {' | '.join(gains)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["measure", "estimate"])
    parser.add_argument("--mpirun", default="mpirun", help="the launcher, with any options of its own")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--tare", type=Path, help="the program; by default cargo builds it")
    options = parser.parse_args()
    if options.task == "estimate":
        estimate()
    else:
        program = (options.tare or built_program("tare", "tare")).resolve()
        measure(options.mpirun, options.ranks, program, options.batch)


if __name__ == "__main__":
    main()
