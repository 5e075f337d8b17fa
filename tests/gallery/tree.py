"""What a machine's kernel and driver show: /sys, /dev, parts of /proc, the kernel log, and NVML's answers."""

import ipaddress
import os
import struct
import time
import uuid
from pathlib import Path

from tests.gallery import amd_tree
from tests.lab.cluster import ip

FIRST_PID = 2  # of the processes on the GPUs, which are the first that a node starts
_STATES = {"ACTIVE": ("4: ACTIVE", "5: LinkUp"), "INIT": ("2: INIT", "5: LinkUp"), "DOWN": ("1: DOWN", "2: Polling")}
_RATES = {10: "4X SDR", 40: "4X QDR", 50: "1X HDR", 100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}
# As on a healthy port after months of work.
_COUNTERS = {"link_downed": 255, "port_rcv_errors": 14, "symbol_error": 0, "link_error_recovery": 0}
_MODULES = {"open": "UNIX Open Kernel Module for x86_64", "proprietary": "UNIX x86_64 Kernel Module"}


def processes(machine):
    return list(dict.fromkeys(name for gpu in machine.gpus.values() for name in gpu.processes | gpu.graphics))


def _addresses(machine, node, name):
    """A port's LID, and its GIDs with their types."""
    adapters = machine.all_adapters
    adapter, serial = adapters[name], int(node[1:]) * 256 + list(adapters).index(name)
    local = ipaddress.ip_address(f"fe80::a288:c2ff:fe00:{serial:x}").exploded
    if adapter.layer != "Ethernet":
        return serial if adapter.layer == "InfiniBand" and adapter.state == "ACTIVE" else 0, [(local, "IB/RoCE v1")]
    gids = [local]
    if adapter.interface in machine.interfaces:
        own = ipaddress.ip_address(ip(node, f"eth{machine.interfaces.index(adapter.interface)}")).packed
        gids.append(f"{'0000:' * 5}ffff:{own[:2].hex()}:{own[2:].hex()}")
    return 0, [(gid, kind) for gid in gids for kind in ("IB/RoCE v1", "RoCE v2")]


def cables(machine, node):
    """See standins/cabled_verbs.c. A link-local GID crosses no router, and so is on no network."""
    for name, adapter in machine.all_adapters.items():
        lid, gids = _addresses(machine, node, name)
        if adapter.network and adapter.state == "ACTIVE" and (lid or len(gids) > 2):
            yield f"{lid} {gids[-1][0]} {adapter.network}\n"


class Tree:
    def __init__(self, root: Path, machine, node):
        self._root, self._machine, self._job, self._node = root, machine, machine.job, node
        self._folders = set()

    def write(self, path, content, mode=None):
        with open(self._place(path), "wb") as file:
            file.write(content if isinstance(content, bytes) else f"{content}\n".encode())
            if mode is not None:
                os.fchmod(file.fileno(), mode)

    def link(self, path, target):
        """Relative, so that writing through it never leaves the tree."""
        os.symlink("../" * (path.count("/") - 1) + target[1:], self._place(path))

    def _place(self, path):
        place = f"{self._root}/{path}"
        if (folder := os.path.dirname(place)) not in self._folders:
            os.makedirs(folder, exist_ok=True)
            self._folders.add(folder)
        return place

    def fill(self):
        machine, adapters = self._machine, self._machine.all_adapters
        gpus = machine.gpus if machine.driver.module != "none" or machine.driver.vendor == "amd" else {}
        devices = [each for kind in (gpus, adapters, machine.others) for each in kind.values()]
        self._bus([device for device in devices if device.on_the_bus])
        for number, (name, adapter) in enumerate(adapters.items()):
            if adapter.on_the_bus:
                self._adapter(number, name, adapter)
        self._interfaces()
        if machine.driver.vendor == "amd":
            amd_tree.fill(
                self, machine, self._node, {name: pid for pid, name in enumerate(processes(machine), FIRST_PID)}
            )
        else:
            self._driver()
            self._nvml()
        self._kernel()
        for path, text in machine.files.items():
            self.write(path, text)

    def _bus(self, devices):
        machine = self._machine
        bridges = {tuple(device.path[:depth]) for device in devices for depth in range(2, len(device.path))}
        acs = bytes(0x100) + struct.pack("<IHH", 0x0001000D, 0x5F, 0x1D if machine.acs else 0)
        for path in bridges:
            folder = self.function(path, "10b5:c030", "060400", "pcieport")
            self.write(f"{folder}/config", acs.ljust(4096, b"\0")[: None if self._is_real_root else 64])
        for group, device in enumerate(devices):
            folder = self.function(device.path, device.pci_id, device.pci_class, device.driver)
            if machine.iommu:
                self.write(f"/sys/kernel/iommu_groups/{group}/type", machine.iommu)
                self.link(f"{folder}/iommu_group", f"/sys/kernel/iommu_groups/{group}")

    @property
    def _is_real_root(self):
        return self._job.root and not self._job.in_container

    def function(self, path, pci_id, pci_class, driver):
        folder = "/".join(["/sys/devices", *path])
        for name, value in zip(("vendor", "device", "class"), (*pci_id.split(":"), pci_class), strict=True):
            self.write(f"{folder}/{name}", f"0x{value}")
        self.link(f"/sys/bus/pci/devices/{path[-1]}", folder)
        if driver:
            self.link(f"{folder}/driver", f"/sys/bus/pci/drivers/{driver}")
            self.link(f"/sys/bus/pci/drivers/{driver}/{path[-1]}", folder)
        return folder

    def of_class(self, kind, name, device):
        folder = f"{device}/{kind}/{name}"
        self.link(f"{folder}/device", device)
        self.link(f"/sys/class/{kind}/{name}", folder)
        return folder

    def _adapter(self, number, name, adapter):
        machine, device = self._machine, "/".join(["/sys/devices", *adapter.path])
        given = self._job.adapters is None or name in self._job.adapters
        if adapter.function_of:
            self.link(f"{device}/physfn", f"/sys/bus/pci/devices/{machine.adapters[adapter.function_of].bus_id}")
        if adapter.layer == "Slingshot":
            self.of_class("cxi", name, device)
            if given:
                self.write(f"/dev/{name}", "", 0o666)
        if adapter.layer in ("Slingshot", "TCP"):
            return
        self.write(f"{self.of_class('infiniband_verbs', f'uverbs{number}', device)}/ibdev", name)
        if given:
            self.write(f"/dev/infiniband/uverbs{number}", "", 0o666)
        folder = self.of_class("infiniband", name, device)
        lid, gids = _addresses(machine, self._node, name)
        state, physical = _STATES[adapter.state]
        gigabits = adapter.gigabits if adapter.state != "DOWN" else 40 if adapter.layer == "Ethernet" else 10
        port = {
            "state": state,
            "phys_state": physical,
            "rate": f"{gigabits} Gb/sec ({_RATES[gigabits]})",
            "link_layer": "Unknown" if adapter.layer == "EFA" else adapter.layer,
            "lid": hex(lid),
        }
        for index, (gid, kind) in enumerate(gids):
            port |= {f"gids/{index}": gid, f"gid_attrs/types/{index}": kind}
            if adapter.layer == "Ethernet":
                port[f"gid_attrs/ndevs/{index}"] = adapter.interface
        if adapter.layer != "EFA" and not adapter.function_of:
            port |= {f"counters/{counter}": value for counter, value in _COUNTERS.items()}
        for file, text in port.items():
            self.write(f"{folder}/ports/1/{file}", text)
        self.write(f"{folder}/node_guid", f"a088:c203:{int(self._node[1:]):04x}:{number:04x}")
        self.write(f"{folder}/fw_ver", adapter.firmware)
        if adapter.board:
            self.write(f"{folder}/board_id", adapter.board)

    def _interfaces(self):
        machine = self._machine
        self.write("/sys/class/net/lo/mtu", 65536)
        for name in machine.interfaces:
            adapter = next((each for each in machine.adapters.values() if each.interface == name), None)
            if adapter and adapter.on_the_bus:
                folder = self.of_class("net", name, "/".join(["/sys/devices", *adapter.path]))
                self.write(f"{folder}/speed", adapter.gigabits * 1000)
            self.write(f"/sys/class/net/{name}/mtu", machine.mtu)

    def _driver(self):
        machine, driver = self._machine, self._machine.driver
        if driver.module == "none":
            return
        self.write("/proc/driver/nvidia/version", f"NVRM version: NVIDIA {_MODULES[driver.module]}  {driver.version}")
        for module in ["nvidia", *["nvidia_peermem"] * driver.peermem]:
            self.write(f"/sys/module/{module}/version", driver.version)
        for name in ("nvidiactl", "nvidia-uvm"):
            self.write(f"/dev/{name}", "", 0o666)
        driven = {key: gpu for key, gpu in machine.gpus.items() if gpu.on_the_bus and gpu.driver == "nvidia"}
        for minor, (key, gpu) in enumerate(driven.items()):
            if key in machine.jobs_gpus or not self._job.in_container:
                # To an ordinary user, a file with no permissions is what a device cgroup makes of one.
                self.write(f"/dev/nvidia{minor}", "", 0o666 if key in machine.jobs_gpus else 0)
                self.write(f"/proc/driver/nvidia/gpus/{gpu.bus_id}/information", f"Device Minor: \t {minor}")

    def _nvml(self):
        machine, driver = self._machine, self._machine.driver
        gpus = [gpu for gpu in machine.jobs_gpus.values() if gpu.on_the_bus and gpu.in_nvml]
        lines = {"-.Init": driver.init, "-.Driver": driver.version, "-.Cuda": driver.cuda, "-.Count": len(gpus)}
        for index, gpu in enumerate(gpus):
            used = gpu.used_mib + sum((gpu.processes | gpu.graphics).values())
            answers = {
                "Handle": 0,
                "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, self._node + gpu.bus_id)}",
                "PciInfo": f"0000{gpu.bus_id.upper()}",
                "Process": self._running(gpu.processes),
                "GraphicsProcess": self._running(gpu.graphics),
            }
            if gpu.memory_mib:
                answers["MemoryInfo"] = f"{gpu.memory_mib << 20} {gpu.memory_mib - used << 20} {used << 20}"
            lines |= {f"{index}.{call}": answer for call, answer in (answers | gpu.nvml).items()}
        self.write("/standins/nvml", "\n".join(f"{key}={answer}" for key, answer in lines.items()))

    def _running(self, held):
        """A pod has its own process ids, and NVML shows it none of the host's."""
        if not held or self._job.within == "pod":
            return "0"
        return " ".join(f"{FIRST_PID + processes(self._machine).index(name)} {mib << 20}" for name, mib in held.items())

    def _kernel(self):
        machine, kib = self._machine, self._machine.memory_gib << 20
        self.write("/proc/meminfo", f"MemTotal: {kib} kB\nMemAvailable: {kib * 9 // 10} kB")
        self.write("/proc/cpuinfo", f"processor\t: 0\nflags\t\t: fpu{' hypervisor' * machine.virtual} lahf_lm")
        self.write("/standins/numa_balancing", int(machine.numa_balancing))
        top, dev = ("overlay", "tmpfs") if self._job.in_container else ("ext4", "devtmpfs")
        self.write("/standins/mounts", f"root / {top} rw 0 0\ndev /dev {dev} rw 0 0")
        if not self._job.in_container:
            lately = int(max(0, time.monotonic() - 60) * 1e6)
            records = ["5,0,0,-;Linux version 6.8.0", *(f"4,1,{lately},-;{line}" for line in machine.log)]
            self.write("/dev/kmsg", "\n".join(records), 0o600)
