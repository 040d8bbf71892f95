"""Run the manual's recipe for several nodes, kill one node, resume, and compare with one process's results.

    python -m tools.studies nodes WORK

The nodes are network namespaces of one machine, joined by a virtual cable. It needs Linux, `ip` and root.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import seg_uncertainty as su
from tools.benchmarks.data import FACTORY, write_encoder, write_network, write_pictures

NODES = {"su-node0": "10.213.0.1", "su-node1": "10.213.0.2"}
IMAGES, DONE_BEFORE_KILL, PATIENCE = 60, 10, 600


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def namespaces() -> Iterator[None]:
    first, second = NODES
    try:
        for node in NODES:
            _ip(f"netns add {node}")
        _ip(f"-n {first} link add name cable type veth peer name cable netns {second}")
        for node, address in NODES.items():
            _ip(f"-n {node} address add {address}/24 dev cable")
            _ip(f"-n {node} link set dev cable up")
            _ip(f"-n {node} link set dev lo up")
        yield
    finally:
        for node in NODES:
            kill(node)
            _ip(f"netns delete {node}")


def kill(node: str) -> None:
    """As when its power fails."""
    listed = subprocess.run(["ip", "netns", "pids", node], capture_output=True, text=True)
    for process in listed.stdout.split():
        os.kill(int(process), signal.SIGKILL)


def start(command: list[str]) -> list[subprocess.Popen[bytes]]:
    """The namespaces share a host name, so each is told its address, and which is the first."""
    first = next(iter(NODES.values()))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{first}:29500", "--rdzv-id", "maps"]
    processes = []
    for node, address in NODES.items():
        own = ["--local-addr", address, "--rdzv-conf", f"is_host={address == first}", "--no-python"]
        inside = ["ip", "netns", "exec", node, "env", "GLOO_SOCKET_IFNAME=cable"]
        processes.append(subprocess.Popen([*inside, *torchrun, *own, *command]))
    return processes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, help="a new folder")


def run(options: argparse.Namespace) -> None:
    work = options.work.resolve()
    work.mkdir(parents=True)
    write_network(work / "network.safetensors")
    write_encoder(work / "encoder")
    write_pictures(work, IMAGES, (192, 256))
    command = [sys.executable, "-m", "seg_uncertainty", "evaluate", "--second-opinion", "--device", "cpu"]
    command += ["--checkpoint", f"{work}/network.safetensors", "--model-factory", FACTORY]
    command += [
        "--images",
        f"{work}/images",
        "--masks",
        f"{work}/masks",
        "--opinion-model",
        f"{work}/encoder",
    ]
    shared = work / "shared"

    def done() -> int:
        return len(list(shared.glob(".state/[!.]*.npz")))

    with namespaces():
        processes = start([*command, "--out", str(shared)])
        while done() < DONE_BEFORE_KILL and all(process.poll() is None for process in processes):
            time.sleep(0.05)
        kill(list(NODES)[-1])
        statuses = [process.wait(PATIENCE) for process in processes]
        before = done()
        resumed = [process.wait(PATIENCE) for process in start([*command, "--out", str(shared)])]
    subprocess.run([*command, "--out", str(work / "alone")], check=True)

    ours, alone = su.open_results(shared), su.open_results(work / "alone")
    pairs = [(row["name"], map) for row in alone.images for map in alone.run["maps"]]
    same_maps = all(np.array_equal(ours.map(*pair), alone.map(*pair)) for pair in pairs)
    print(f"After the kill: exit statuses {statuses}, and {before} of {IMAGES} images done")
    print(f"After resuming: exit statuses {resumed}, in {ours.run['processes']} processes")
    print(f"As one process's: the maps {same_maps}, the metrics {ours.metrics == alone.metrics}")
