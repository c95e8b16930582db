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


def steps(command: list[str | Path], variables: dict[str, str]) -> list[float]:
    """The median seconds of a step that sends nothing, and then of what each other kind adds."""
    rounds = [list(map(float, line.split())) for line in programs.output_of(command, variables).splitlines()]
    return [median(column) for column in zip(*([alone, *(it - alone for it in others)] for alone, *others in rounds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    rankwire, target = programs.build("--bin", "rankwire"), ROOT / "target/frameworks"
    options: list[str | Path] = ["--manifest-path", ROOT / "frameworks/Cargo.toml", "--target-dir", target]
    programs.output_of(["cargo", "build", "--release", *options, "-p", "rankwire-candle", "--example", "gpt2"])

    ours: list[str | Path] = [rankwire, "run", "-n", RANKS, target / "release/examples/gpt2", "time", "--length", TOKENS]
    contestants: Contestants = {
        f"Rankwire, {path}": partial(steps, ours, {"RANKWIRE_TRANSPORTS": path, "RAYON_NUM_THREADS": "1"}) for path in ["shm", "tcp"]
    }
    contestants["DDP"] = partial(steps, [programs.HERE / "peers/peer", "gloo", "tcp", RANKS, "ddp", TOKENS], {})
    samples = in_turns("training", contestants, rounds)
    print("| library | step (ms) | communication (ms) | share | over DDP's |\n| --- | --- | --- | --- | --- |")
    for name, runs in samples.items():
        for kind in range(1, len(runs[0])):
            step, extra = median(run[0] + run[kind] for run in runs), median(run[kind] for run in runs)
            ratio = median(run[kind] / peer[1] for run, peer in zip(runs, samples["DDP"], strict=True))
            label = name + ", overlapped" * (kind == 2)
            print(f"| {label} | {step * 1e3:,.0f} | {extra * 1e3:,.0f} | {extra / step:.0%} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
