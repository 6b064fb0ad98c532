#!/usr/bin/env python3
"""Time predictions of the zoo's image models on the CPU, in tare and in ONNX Runtime, and print a Markdown table.

ONNX Runtime gets tare's own export, with all its optimisations on. The sides take turns, and each keeps its best.
"""
import argparse
import os
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from compare_zoo import hold_to, results
from programs import built_program

# As in zoo/main.rs.
BLOCK_SECONDS = 0.1
BLOCKS = 7


def rival_ms(path: Path, batch: int) -> float:
    """The session ends with the call, since its threads spin while they wait."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    [port] = session.get_inputs()
    inputs = {port.name: np.random.default_rng(0).standard_normal([batch, *port.shape[1:]], np.float32)}
    timer = timeit.Timer(lambda: session.run(None, inputs))
    count = max(1, int(BLOCK_SECONDS / min(timer.repeat(3, 1))))
    return 1e3 * statistics.median(timer.repeat(BLOCKS, count)) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, help="the program built from zoo/; by default cargo builds it")
    parser.add_argument("--models", default="resnet18,mobilenet")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, help="hold both sides to this many processors")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    program = str((options.zoo or built_program("tare-benches", "zoo")).resolve())
    hold_to(options.threads)

    table = ["| Model | Batch | tare, ms | ONNX Runtime, ms | Speed-up |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder:
        results([program, "export", options.models, folder])
        for model in options.models.split(","):
            command = [program, "predict", model, "cpu", str(options.batch)]
            rounds = [(results(command)[0]["ms"], rival_ms(Path(folder, f"{model}.onnx"), options.batch))
                      for _ in range(options.rounds)]
            ours, theirs = map(min, zip(*rounds, strict=True))
            table.append(f"| {model} | {options.batch} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
