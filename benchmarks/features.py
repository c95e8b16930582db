#!/usr/bin/env python3
"""Times Rankwire's features against its plainest path, in alternating rounds. Run nothing else meanwhile."""

import argparse
from functools import partial

import programs
from cases import KIB, MIB, Case, size_label
from rounds import Contestants, medians, rounded

SIZES = (8, 64 * KIB, 16 * MIB)
MESSAGES = (8, 64 * KIB, 4 * MIB)
BLOCKS = (24, 64 * KIB, 16 * MIB)
LONG = (MIB, 16 * MIB)


def print_against_first(title: str, sizes: tuple[int, ...], contestants: Contestants, rounds: int) -> None:
    for size, times in zip(sizes, medians(title, contestants, rounds), strict=True):
        base = next(iter(times.values()))
        cells = (f"{name} {rounded(time)} µs ({time / base:.2f})" for name, time in times.items())
        print(f"{title}, {size_label(size)}:", ", ".join(cells), flush=True)


def print_overlap(path: str, sizes: tuple[int, ...], contestants: Contestants, rounds: int) -> None:
    for size, times in zip(sizes, medians(f"{path}, overlap", contestants, rounds), strict=True):
        hidden = {work: 1 - (times[f"{work}-beside"] - times[work]) / times["allreduce"] for work in ["compute", "sleep"]}
        cells = [f"{name} {rounded(time)} µs" for name, time in times.items()]
        cells += [f"{share:.0%} hidden behind {work}" for work, share in hidden.items()]
        print(f"{path}, overlap, {size_label(size)}:", ", ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    rankwire, program = programs.build("--bin", "rankwire"), programs.build("--example", "features")

    def features(path: str, kinds: list[str], sizes: tuple[int, ...]) -> Contestants:
        return {kind: partial(programs.time_feature, rankwire, program, Case(path, 2, kind, sizes)) for kind in kinds}

    def bench(path: str, operation: str, variables: dict[str, str]) -> partial[list[float]]:
        return partial(programs.time_rankwire, rankwire, Case(path, 2, operation, SIZES), "multi-thread", variables)

    print_against_first("shm, round trip", MESSAGES, features("shm", ["slice", "serde", "ask"], MESSAGES), rounds)
    for ranks in [2, 6]:
        even = {it: partial(programs.time_feature, rankwire, program, Case("shm", ranks, it, BLOCKS)) for it in ["alltoall", "alltoallv"]}
        print_against_first(f"shm, {ranks} ranks, equal parts", BLOCKS, even, rounds)
    for checked in ["sum-i8", "sum-i32", "sum-i64", "prod-i32", "prod-u64", "prod-i64"]:
        print_against_first("shm, allreduce", LONG, features("shm", [f"wrapping-{checked}", checked], LONG), rounds)
    kinds, sizes = ["allreduce", "compute", "compute-beside", "sleep", "sleep-beside"], (16 * MIB,)
    for path in ["shm", "tcp"]:
        print_overlap(path, sizes, features(path, kinds, sizes), rounds)
        verified = {name: bench(path, "allreduce", {"RANKWIRE_VERIFY": on}) for name, on in [("plain", "0"), ("verified", "1")]}
        print_against_first(f"{path}, allreduce", SIZES, verified, rounds)
    print_against_first("ping-pong", SIZES, {path: bench(path, "pingpong", {}) for path in ["tcp", "quic"]}, rounds)


if __name__ == "__main__":
    main()
