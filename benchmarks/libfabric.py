#!/usr/bin/env python3
"""Times the ofi transport and MPICH, both on libfabric's tcp provider over loopback, in alternating rounds.

It installs MPICH on first use, and loads the libfabric that comes with it. Run nothing else meanwhile.
"""

import argparse
from functools import partial
from statistics import median

import programs
from cases import KIB, MIB, Case, size_label
from rounds import Contestants, in_turns, rounded

CASES = [("pingpong", 8), ("pingpong", 64 * KIB), ("pingpong", MIB), ("allreduce", 8), ("allreduce", MIB), ("allreduce", 16 * MIB)]
SETTINGS = {
    "RANKWIRE_TRANSPORTS": "ofi",
    "RANKWIRE_OFI_PROVIDER": "tcp",
    "RANKWIRE_RDMA_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "LD_LIBRARY_PATH": str(programs.CACHE / "mpich/lib"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    rankwire = programs.build("--bin", "rankwire", "--features=rankwire/ofi")
    print("| operation | size | Rankwire (µs) | MPICH (µs) | ratio |\n| --- | --- | --- | --- | --- |")
    for operation, size in CASES:
        case = Case("tcp", 2, operation, (size,))
        contestants: Contestants = {
            "MPICH": partial(programs.time_peer, "mpich", case),
            "Rankwire": partial(programs.time_rankwire, rankwire, case, programs.RUNTIMES[0], SETTINGS),
        }
        theirs, ours = ([time for [time] in runs] for runs in in_turns(operation, contestants, rounds).values())
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        print(f"| {operation} | {size_label(size)} | {rounded(median(ours))} | {rounded(median(theirs))} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
