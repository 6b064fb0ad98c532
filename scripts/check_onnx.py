#!/usr/bin/env python3
"""Check that ONNX Runtime gives tare's results, for every operation and for the benchmarks' zoo.

Needs numpy, onnx and onnxruntime. Each NAME.onnx has a NAME.json beside it, with inputs at several batch sizes and
tare's outputs for them. Prints the largest difference of each file, and fails if one is past the limit.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

ROOT = Path(__file__).resolve().parent.parent
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
# For values up to 1; larger ones are held to this share of their size.
LIMIT = 2e-5
# As the file is written, and as the runtime rewrites it.
LEVELS = [onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL]


def export_all(folder: Path) -> None:
    environment = os.environ | {"TARE_ONNX_CASES": str(folder)}
    tests = ["cargo", "test", "--quiet", "--workspace", "--test", "library", "onnx::"]
    subprocess.run(tests, cwd=ROOT, env=environment, check=True)
    zoo = ["cargo", "run", "--quiet", "-p", "tare-benches", "--bin", "zoo", "export", "all", str(folder)]
    subprocess.run(zoo, cwd=ROOT, check=True)


def array(described: dict[str, Any], dtype: Any) -> np.ndarray:
    return np.array(described["values"], dtype).reshape(described["shape"])


def differences(session: onnxruntime.InferenceSession, sample: dict[str, Any]) -> list[float]:
    ports = zip(session.get_inputs(), sample["inputs"], strict=True)
    outputs = session.run(None, {port.name: array(given, TYPES[port.type]) for port, given in ports})
    found = []
    for port, theirs, described in zip(session.get_outputs(), outputs, sample["outputs"], strict=True):
        ours = array(described, np.float64)
        if ours.shape != theirs.shape:
            raise SystemExit(f"{port.name} is {theirs.shape}, but tare's is {ours.shape}")
        found.append(float(np.max(np.abs(ours - theirs) / np.maximum(1, np.abs(ours)))))
    return found


def check(path: Path) -> bool:
    onnx.checker.check_model(path, full_check=True)
    samples = json.loads(path.with_suffix(".json").read_text())
    runs = []
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        runs += [differences(session, sample) for sample in samples]
    by_output = np.max(runs, axis=0)
    batches = [sample["inputs"][0]["shape"][0] for sample in samples]
    print(f"{path.stem}: {by_output.max():.1e} in output {by_output.argmax()}, at batch sizes {batches}", flush=True)
    return bool(by_output.max() <= LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="files exported earlier; by default cargo makes them")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            folder = Path(scratch)
            export_all(folder)
        paths = sorted(folder.glob("*.onnx"))
        if not paths:
            raise SystemExit(f"{folder} holds no .onnx file")
        failed = [path.stem for path in paths if not check(path)]
    if failed:
        raise SystemExit(f"past the limit of {LIMIT}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
