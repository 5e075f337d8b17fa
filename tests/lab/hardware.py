"""Hardware for a lab node: what its stand-in libraries answer, and what its /sys shows."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

import pytest

STANDINS = Path(__file__).parent / "standins"
TOOLS = Path(__file__).parents[2] / ".lab"  # what `make test` installs besides packages


@functools.cache
def library(source, name, *flags):
    """Built once for each version of its source."""
    built = TOOLS / "standins" / hashlib.sha256((STANDINS / source).read_bytes()).hexdigest()[:16] / name
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    draft = built.with_suffix(f".{os.getpid()}")
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, "-o", draft, STANDINS / source], check=True)
    return draft.replace(built)


def bus_id(index):
    return f"0000:{0x1B + 0x10 * index:02X}:00.0"


def gpus(count, **answers):
    """What NVML answers for healthy H100s. Override with keys such as `**{"1.Name": "!15"}`; None drops a line."""
    lines = {"-.Init": "0", "-.Driver": "550.163.01", "-.Cuda": "12040", "-.Count": str(count)}
    for index in range(count):
        healthy = {
            "Handle": "0",
            "UUID": f"GPU-{index:08x}-aaaa-bbbb-cccc-dddddddddddd",
            "Name": "NVIDIA H100 80GB HBM3",
            "PciInfo": f"0000{bus_id(index)}",
            "MemoryInfo": f"{80 << 30} {80 << 30} 0",
            "CudaComputeCapability": "9 0",
            "MigMode": "0 0",
            "EccMode": "1 1",
            "TotalEccErrors": "12 0 9000 3",
            "RemappedRows": "2 1 0 0",
            "ComputeMode": "0",
            "Process": "0",
            "PerformanceState": "0",
            "CurrPcieLinkWidth": "16",
            "CurrentClocksThrottleReasons": "0x5",
            "NvLinkState": "1" * 18,
            "Field91": "18",
            "Field230": "0",
            "GpuFabricInfo": "3 0",
        }
        lines |= {f"{index}.{call}": answer for call, answer in healthy.items()}
    return {key: value for key, value in (lines | answers).items() if value is not None}


def pci_gpus(count):
    files = {"vendor": "0x10de", "class": "0x030200"}
    return {f"bus/pci/devices/{bus_id(i).lower()}/{name}": text for i in range(count) for name, text in files.items()}


def adapter(name, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", layer="InfiniBand"):
    physical = "5: LinkUp" if "ACTIVE" in state else "2: Polling"
    port = {"state": state, "phys_state": physical, "rate": rate, "link_layer": layer}
    return {f"class/infiniband/{name}/fw_ver": "28.39.1002"} | {
        f"class/infiniband/{name}/ports/1/{file}": text for file, text in port.items()
    }


def tool(path):
    if not (TOOLS / path).exists():
        pytest.skip(f"needs .lab/{path}, which `make test` installs (Pythons come through micromamba)")
    return TOOLS / path
