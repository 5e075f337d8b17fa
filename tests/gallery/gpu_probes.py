"""Run on a machine, this prints what the GPU probes find there. It takes half the time of starting an agent."""

import pickle
import sys

from preflight.agent.probes import amdgpu, gpu_bus, kernel_log, nvml

if __name__ == "__main__":
    probes = {"gpu_bus": gpu_bus, "nvml": nvml, "kernel_log": kernel_log}
    found = {fact: list(probe.read())[-1] for fact, probe in probes.items()}
    found["amdgpu"] = list(amdgpu.read())[-1] if found["gpu_bus"].vendor == "amd" else None
    pickle.dump(found, sys.stdout.buffer)
