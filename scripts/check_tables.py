#!/usr/bin/env python3
"""Trains on scikit-learn's tables with no options, and checks that a row's logits do not depend on how it arrives.

Usage: check_tables.py TARE. It needs numpy, pandas, scikit-learn and onnxruntime.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from sklearn import datasets

SEEDS = range(5)
LEAST_ACCURACY = 0.93
TOLERANCE = 1e-4


def run(tare: str, *arguments: object) -> list[dict[str, Any]]:
    """The JSON lines of one command."""
    done = subprocess.run([tare, *map(str, arguments), "--json"], check=True, capture_output=True, text=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def largest_difference(tare: str, checkpoint: Path, features: pd.DataFrame, seed: int) -> float:
    """Between ONNX Runtime's logits for some random rows and tare's, from every kind of file that can hold them."""
    random = np.random.default_rng(seed)
    rows = features.sample(7, random_state=seed)
    # A row of small whole numbers is the one that would pass for pixels.
    rows.iloc[0] = rows.iloc[0].round().clip(0, 255)
    exported = checkpoint / "model.onnx"
    run(tare, "export", "--checkpoint", checkpoint, "--onnx", exported)
    wanted = onnxruntime.InferenceSession(str(exported)).run(None, {"input": rows.to_numpy(np.float32)})[0]

    rows[:1].to_csv(checkpoint / "alone.csv", index=False, header=False)
    rows[random.permutation(rows.columns)].to_csv(checkpoint / "shuffled.csv.gz")
    rows.to_csv(checkpoint / "commas.csv", sep=";", decimal=",", index=False)
    np.save(checkpoint / "bytes.npy", rows[:1].to_numpy(np.uint8))
    np.savez(checkpoint / "floats.npz", x=rows.to_numpy())
    differences = []
    for name in ["alone.csv", "shuffled.csv.gz", "commas.csv", "bytes.npy", "floats.npz"]:
        lines = run(tare, "predict", "--checkpoint", checkpoint, checkpoint / name)
        logits = np.array([line["logits"] for line in lines])
        differences.append(np.abs(logits - wanted[: len(logits)]).max())
    return float(max(differences))


def check(tare: str, name: str, folder: Path) -> bool:
    """Prints one table's figures, and tells whether they are good enough."""
    table = getattr(datasets, f"load_{name}")(as_frame=True)
    file = folder / f"{name}.csv"
    table.frame.to_csv(file)
    checkpoints = [folder / f"{name}-{seed}" for seed in SEEDS]
    started = time.perf_counter()
    ends = [run(tare, "train", "--data", file, "--seed", seed, "--out", checkpoints[seed])[-1] for seed in SEEDS]
    seconds = (time.perf_counter() - started) / len(SEEDS)
    accuracy = float(np.mean([end["test_accuracy"] for end in ends]))
    difference = max(largest_difference(tare, checkpoints[seed], table.data, seed) for seed in SEEDS)
    print(f"{name}: mean accuracy {accuracy:.1%}, {seconds:.2f} s a run, logits within {difference:.1e} of ONNX's")
    return accuracy >= LEAST_ACCURACY and difference <= TOLERANCE


def main() -> int:
    """The exit status: 1 if a table falls short."""
    if len(sys.argv) != 2:
        print(__doc__, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        results = [check(sys.argv[1], name, Path(folder)) for name in ["iris", "wine", "breast_cancer", "digits"]]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
