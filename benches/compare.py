#!/usr/bin/env python3
"""Time tare and its rivals one after another on this machine, and print a Markdown table.

The rival is the fastest of PyTorch's tuned and compile modes and JAX on a GPU, and the faster of
PyTorch's eager and tuned modes on the CPU. Each raw result goes to standard error as a JSON line.
"""
import argparse
import itertools
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from compare_zoo import hold_to, results

HERE = Path(__file__).resolve().parent


def peer(mode: str, device: str, models: str, batches: str, precisions: str) -> list[str]:
    if mode == "jax":
        return [sys.executable, str(HERE / "peers/jax_peer.py"), models, batches, precisions]
    return [sys.executable, str(HERE / "peers/torch_peer.py"), models, batches, device, precisions, mode]


def fill_compile_cache(models: str, batches: str, precisions: str) -> None:
    """torch.compile takes most of the time and little of the card, so its cache is filled in parallel first."""
    cases = itertools.product(models.split(","), precisions.split(","))
    commands = (peer("compile", "cuda", model, batches, precision) for model, precision in cases)
    for process in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]:
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--tare", default=str(HERE.parent / "target/release/tare"), help="the program to time")
    parser.add_argument("--models", default="mlp,lenet,cnn5,odd")
    parser.add_argument("--batches", default="20,100")
    parser.add_argument("--precisions", help="default: tf32,bf16,f32 on a GPU and f32 on the CPU")
    parser.add_argument("--rivals", help="default: eager,tuned,compile,jax on a GPU and eager,tuned on the CPU")
    parser.add_argument("--threads", type=int, help="CPU threads for both sides; default: each side's own")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--rounds", type=int, default=1, help="let the sides take turns, and keep each one's best")
    options = parser.parse_args()
    hold_to(None, options.avx2)
    on_gpu = options.device == "cuda"
    precisions = options.precisions or ("tf32,bf16,f32" if on_gpu else "f32")
    rivals = (options.rivals or ("eager,tuned,compile,jax" if on_gpu else "eager,tuned")).split(",")

    if "compile" in rivals:
        fill_compile_cache(options.models, options.batches, precisions)
    if options.threads:
        os.environ["OMP_NUM_THREADS"] = str(options.threads)
    cases = list(itertools.product(*(each.split(",") for each in (precisions, options.models, options.batches))))
    times: dict[tuple[str, ...], list[float]] = defaultdict(list)
    peaks = {}
    for _ in range(options.rounds):
        for mode in rivals:
            rival = peer(mode, options.device, options.models, options.batches, precisions)
            for row in results(rival):
                times[mode, row["precision"], row["model"], str(row["batch"])].append(row["step_ms"])
        for precision, model, batch in cases:
            name = str(HERE / "odd.toml") if model == "odd" else model
            command = [options.tare, "bench", "--json", "--device", options.device, "--model", name]
            command += ["--batch-size", batch, "--precision", precision]
            row = results(command + (["--threads", str(options.threads)] if options.threads else []))[-1]
            times["tare", precision, model, batch].append(row["step_ms"])
            peaks[precision, model, batch] = row["measured_peak_bytes"]
    table = [["Model", "Batch", "Precision", *rivals, "tare", "Speed-up", "tare's MiB"], ["---"] * (len(rivals) + 6)]
    for precision, model, batch in cases:
        *theirs, ours = (min(times[side, precision, model, batch]) for side in [*rivals, "tare"])
        milliseconds = [f"{ms:.3g}" if ms < 100 else f"{ms:.0f}" for ms in [*theirs, ours]]
        summary = [f"{min(theirs) / ours:.2f}", f"{peaks[precision, model, batch] / 2**20:.0f}"]
        table.append([model, batch, precision, *milliseconds, *summary])
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
