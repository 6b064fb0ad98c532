#!/usr/bin/env python3
"""Time the zoo's training steps in tare and in PyTorch on this machine, and print a Markdown table.

PyTorch's time is that of its fastest mode. It is imported once, and its models are those of peers/zoo.py. Each raw
result goes to standard error as a JSON line.
"""
import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from programs import built_program

HERE = Path(__file__).resolve().parent
Row = dict[str, Any]
Peaks = dict[tuple[str, str], int]
COLUMNS = ["Model", "Batch", "Precision", "tare, ms", "PyTorch, ms", "Its mode", "Speed-up", "tare, MiB",
           "compile, MiB", "tare's kernels", "tare's first step, s"]


def results(command: list[str]) -> list[Row]:
    """The rows are passed on as they come, so that a run that is cut short leaves them behind."""
    rows = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith("{"):
                rows.append(json.loads(line))
    if process.returncode != 0:
        sys.exit(f"this failed: {' '.join(command)}")
    return rows


def hold_to(threads: int | None, avx2: bool = False) -> None:
    """For this process and those that it starts. tare takes a thread for each processor that it may use."""
    if threads:
        allowed = sorted(os.sched_getaffinity(0))
        if not 0 < threads <= len(allowed):
            sys.exit(f"--threads is {threads}, but there are {len(allowed)} processors")
        os.sched_setaffinity(0, allowed[:threads])
        os.environ["OMP_NUM_THREADS"] = str(threads)
    if avx2:
        os.environ.update(TARE_SIMD="avx2", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2",
                          MKL_ENABLE_INSTRUCTIONS="AVX2")


def peer(models: str, device: str, precisions: str, modes: str, batch: list[str]) -> list[str]:
    return [sys.executable, str(HERE / "peers/zoo.py"), models, device, precisions, modes, *batch]


def compiled_peaks(models: list[str], device: str, precisions: str, batch: list[str]) -> Peaks:
    """torch.compile's allocated peak, from a process for each case, since PyTorch holds on to earlier cases' memory.

    Compiling takes most of the time and little of the card, so these run in parallel. That fills its cache too.
    """
    commands = [peer(model, device, precision, "compile", batch) for model in models
                for precision in precisions.split(",")]
    with ThreadPoolExecutor(len(commands)) as pool:
        return {(row["model"], row["precision"]): row["allocated_mib"] for rows in pool.map(results, commands)
                for row in rows}


def fastest(ours: Row, theirs: list[Row]) -> Row:
    alike = [row for row in theirs if all(row[key] == ours[key] for key in ("model", "batch", "precision"))]
    best = min(alike, key=lambda row: row["step_ms"])
    if best["parameters"] != ours["parameters"]:
        sys.exit(f"{ours['model']} has {ours['parameters']} parameters in tare, but {best['parameters']} in PyTorch")
    return best


def milliseconds(row: Row) -> str:
    return f"{row['step_ms']:.3g}" if row["step_ms"] < 100 else f"{row['step_ms']:.0f}"


def print_table(ours: list[Row], theirs: list[Row], peaks: Peaks) -> None:
    table: list[list[Any]] = [COLUMNS, ["---"] * len(COLUMNS)]
    speed_ups: dict[str, list[float]] = {}
    for row in ours:
        rival = fastest(row, theirs)
        speed_up = rival["step_ms"] / row["step_ms"]
        speed_ups.setdefault(row["precision"], []).append(speed_up)
        case = [row["model"], row["batch"], row["precision"]]
        times = [milliseconds(row), milliseconds(rival), rival["mode"], f"{speed_up:.2f}"]
        memory = [round(row["planned_mib"]), peaks.get((row["model"], row["precision"]), "")]
        table.append([*case, *times, *memory, row["kernels"], f"{row['first_step_s']:.2f}"])
    print("\n".join(f"| {' | '.join(map(str, cells))} |" for cells in table), end="\n\n")
    for precision, ratios in speed_ups.items():
        print(f"Geometric mean of the speed-ups in {precision}: {statistics.geometric_mean(ratios):.2f}")
        shares = [row["planned_mib"] / peaks[row["model"], precision] for row in ours
                  if peaks and row["precision"] == precision]
        if shares:
            print(f"Share of compile's memory: {statistics.geometric_mean(shares):.2f}, at most {max(shares):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--zoo", type=Path, help="the program built from zoo/; by default cargo builds it")
    parser.add_argument("--models", default="all")
    parser.add_argument("--batch", type=int, help="default: each model's usual one on a GPU, and 20 on the CPU")
    parser.add_argument("--precisions", help="default: tf32,bf16 on a GPU and f32 on the CPU")
    parser.add_argument("--rivals", help="PyTorch's modes; default: tuned,compile on a GPU and eager,tuned on the CPU")
    parser.add_argument("--threads", type=int, help="hold both sides to this many processors")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--rounds", type=int, default=1, help="let the sides take turns, and keep each one's best")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    precisions = options.precisions or ("tf32,bf16" if on_gpu else "f32")
    rivals = options.rivals or ("tuned,compile" if on_gpu else "eager,tuned")
    size = options.batch if on_gpu or options.batch is not None else 20
    batch = [] if size is None else [str(size)]

    program = str((options.zoo or built_program("tare-benches", "zoo")).resolve())
    hold_to(options.threads, options.avx2)
    timing = [program, "time", options.models, options.device, precisions, *batch]
    ours = results(timing)
    models = list(dict.fromkeys(row["model"] for row in ours))
    compiles = on_gpu and "compile" in rivals.split(",")
    peaks = compiled_peaks(models, options.device, precisions, batch) if compiles else {}
    rival = peer(",".join(models), options.device, precisions, rivals, batch)
    theirs = results(rival)
    for _ in range(options.rounds - 1):
        ours = [min(pair, key=lambda row: row["step_ms"]) for pair in zip(ours, results(timing), strict=True)]
        theirs += results(rival)
    print_table(ours, theirs, peaks)


if __name__ == "__main__":
    main()
