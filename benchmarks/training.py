#!/usr/bin/env python3
"""Times the communication in a training step of distilgpt2, with rankwire-candle and with PyTorch's DDP over Gloo.

It is what a step takes longer than the one before it, which sends nothing. Run nothing else meanwhile.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import programs
from rounds import Contestants, in_turns

ROOT = programs.HERE.parent
RANKS, TOKENS = "2", "64"
# glibc then keeps freed memory, so that a new tensor takes no page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def steps(command: list[str | Path], variables: dict[str, str]) -> list[float]:
    """The median seconds of a step that sends nothing, and then of what each other kind adds."""
    rounds = [list(map(float, line.split())) for line in programs.output_of(command, variables).splitlines()]
    return [median(column) for column in zip(*([alone, *(it - alone for it in others)] for alone, *others in rounds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rankwire, target = programs.build("--bin", "rankwire"), ROOT / "target/frameworks"
    options: list[str | Path] = ["--manifest-path", ROOT / "frameworks/Cargo.toml", "--target-dir", target]
    programs.output_of(["cargo", "build", "--release", *options, "-p", "rankwire-candle", "--example", "gpt2"])

    ours: list[str | Path] = [rankwire, "run", "-n", RANKS, target / "release/examples/gpt2", "time", "--length", TOKENS]
    variants = {"shm": {}, "shm, memory kept": KEEP_MEMORY, "tcp, memory kept": KEEP_MEMORY | {"RANKWIRE_TRANSPORTS": "tcp"}}
    contestants: Contestants = {
        f"Rankwire, {name}": partial(steps, ours, variables | {"RAYON_NUM_THREADS": "1"}) for name, variables in variants.items()
    }
    contestants["DDP"] = partial(steps, [programs.HERE / "peers/peer", "gloo", "tcp", RANKS, "ddp", TOKENS], {})
    samples = in_turns("training", contestants, rounds)
    print("| library | step (ms) | communication (ms) | share | over DDP's | range |\n| --- | --- | --- | --- | --- | --- |")
    for name, runs in samples.items():
        for kind in range(1, len(runs[0])):
            step, extra = median(run[0] + run[kind] for run in runs), median(run[kind] for run in runs)
            ratios = [run[kind] / peer[1] for run, peer in zip(runs, samples["DDP"], strict=True)]
            label = name + ", overlapped" * (kind == 2)
            times = f"{step * 1e3:,.0f} | {extra * 1e3:,.0f} | {extra / step:.0%}"
            print(f"| {label} | {times} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
