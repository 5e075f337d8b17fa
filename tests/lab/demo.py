"""`make demo`: six nodes, four planted faults, one check."""

import subprocess
import sys

from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, Lab, NodeSpec, missing


def main():
    if reason := missing():
        sys.exit(reason)
    healthy = NodeSpec(nvml=hardware.gpus(2))
    lost_gpu = NodeSpec(nvml=hardware.gpus(2, **{"1.MemoryInfo": "!15"}))
    print(
        "Planted: a lost GPU on n2, a firewall on n3, a cut between n5 and n6, and a misspelt variable.\n", flush=True
    )
    with Lab(6, healthy, n2=lost_gpu) as lab:
        lab.close_ephemeral_ports("n3")
        lab.cut("n5", "n6")
        check = [PREFLIGHT, "check", "n[1-6]", "--smoke", "gloo", "--env", "NCCL_SOCKET_IFNAM=eth0", *sys.argv[1:]]
        found_them = subprocess.run(lab.command(*check, env={"TERM": "xterm"}), timeout=300).returncode == 1
    sys.exit(not found_them)


if __name__ == "__main__":
    main()
