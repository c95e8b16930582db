#!/usr/bin/env python3
"""Times TCP between two test hosts with and without encryption, and QUIC, in alternating rounds.

It needs root, iproute2 and util-linux. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import programs
from cases import KIB, MIB
from features import print_against_first
from rounds import Contestants

CASES = {"pingpong": (8, 64 * KIB, MIB, 16 * MIB), "allreduce": (8, MIB, 16 * MIB)}
NETWORK = """
mount -t tmpfs none /run
ip netns add host0
ip netns add host1
ip link add eth0 netns host0 type veth peer name eth0 netns host1
for host in 0 1; do
    ip -n host$host address add 10.77.0.$((host + 1))/24 dev eth0
    ip -n host$host link set eth0 up
    ip -n host$host link set lo up
done
"""


def time_once(rankwire: Path, operation: str, settings: dict[str, str], size: int) -> float:
    job = {"RANKWIRE_SIZE": "2", "RANKWIRE_ROOT": "10.77.0.1:7000", "RANKWIRE_SECRET": "benchmark"}
    bench = [str(rankwire), "bench", operation, "--json", "-b", str(size), "-e", str(size)]
    cores = sorted(os.sched_getaffinity(0))

    def start(rank: int) -> subprocess.Popen[bytes]:
        command = ["ip", "netns", "exec", f"host{rank}", "taskset", "-c", str(cores[rank]), *bench]
        variables = os.environ | job | settings | {"RANKWIRE_RANK": str(rank)}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)

    with start(0) as first, start(1):
        output, _ = first.communicate()
    return float(json.loads(output)["results"][0]["time_us"])


def time_sizes(rankwire: Path, operation: str, settings: dict[str, str]) -> list[float]:
    return [time_once(rankwire, operation, settings, size) for size in CASES[operation]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        # The hosts, and every process on them, end with these namespaces.
        again = [sys.executable, *sys.argv, "--inside", str(programs.build("--bin", "rankwire"))]
        os.execvp("unshare", ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", *again])
    programs.output_of(["sh", "-ec", NETWORK])
    for operation, sizes in CASES.items():
        settings = {"in the clear": {"RANKWIRE_ENCRYPT": "0"}, "encrypted": {}, "QUIC": {"RANKWIRE_TRANSPORTS": "quic"}}
        contestants: Contestants = {name: partial(time_sizes, args.inside, operation, it) for name, it in settings.items()}
        print_against_first(operation, sizes, contestants, args.rounds)


if __name__ == "__main__":
    main()
