"""A machine of the gallery, as its file describes it."""

import functools
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, structs

from preflight.job.tables import as_record, read_table

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in (FOLDER / "machines").glob("*.toml"))


class Device(Struct, kw_only=True):
    at: str  # its way down from a root port, as "15:01.0/16:00.0/17:00.0/18:00.0"; a domain goes before the first
    pci_id: str  # vendor and device
    pci_class: str
    driver: str = ""
    part: str = ""  # a table of parts.toml, or of the machine's [parts], that has its other keys
    on_the_bus: bool = True

    @property
    def path(self):
        first, *rest = self.at.split("/")
        domain, bus, slot = f"0000:{first}".split(":")[-3:]
        return [f"pci{domain}:{bus}", *(f"{domain}:{step}" for step in (f"{bus}:{slot}", *rest))]

    @property
    def bus_id(self):
        return self.path[-1]


class Gpu(Device, kw_only=True):
    memory_mib: int = 0  # 0 if it has none of its own
    used_mib: int = 0  # by the driver or the kernel
    processes: dict[str, int] = {}  # that compute: the MiB of each, by name
    graphics: dict[str, int] = {}
    nvml: dict[str, str] = {}  # see standins/nvml.c
    in_nvml: bool = True
    # The rest are AMD's.
    sysfs: dict[str, str] = {}  # the files of its folder
    gfx: int = 0
    hive: int = 0
    xgmi: str = ""  # see amd_tree.metrics
    slot_width: int = 16  # above its own PCIe switch
    render_mode: int = 0o666
    in_kfd: bool = True
    answers: bool = True  # on the bus


class Adapter(Device, kw_only=True):
    layer: Literal["InfiniBand", "Ethernet", "EFA", "Slingshot", "TCP"]
    gigabits: int
    state: Literal["ACTIVE", "INIT", "DOWN"] = "ACTIVE"
    compute: bool = False  # the site meant it for the GPUs' traffic
    network: str = ""  # what its cable leads to: ports reach those with the same word here
    interface: str = ""
    firmware: str = ""
    board: str = ""
    functions: int = 0  # of SR-IOV, which are numbered after all physical adapters
    function_of: str = ""


class Driver(Struct):
    version: str
    cuda: int = 0
    vendor: Literal["nvidia", "amd"] = "nvidia"
    module: Literal["open", "proprietary", "none"] = "open"  # none: the GPUs are another system's, as under WSL
    peermem: bool = False
    init: str = "0"  # what nvmlInit answers


class Job(Struct):
    """Where the job runs, and what it is given there."""

    within: Literal["host", "cgroup", "enroot", "pod"] = "host"
    root: bool = True
    gpus: list[str] | None = None  # by default, all
    adapters: list[str] | None = None
    plugin: str = ""  # the name of the network in its libnccl-net.so
    kfd: bool = True  # whether it has /dev/kfd
    render_group: bool = True
    memlock_kib: int = -1
    shm_mib: int = 64 << 10
    given: dict[str, str] = {}  # variables from the scheduler or the runtime
    env: dict[str, str] = {}  # the user's own

    @property
    def in_container(self):
        return self.within in ("enroot", "pod")


class Machine(Struct, kw_only=True):
    driver: Driver
    gpus: dict[str, Gpu]
    adapters: dict[str, Adapter] = {}
    others: dict[str, Device] = {}
    interfaces: list[str]  # those with an address. The host's name resolves to the first
    mtu: int = 1500
    memory_gib: int
    gpudirect: bool = True  # as CUDA says
    virtual: bool = False
    iommu: str = ""  # the type of its groups, if it is on
    acs: bool = False
    numa_balancing: bool = False
    files: dict[str, str] = {}  # whatever else a probe may read, by path
    log: list[str] = []  # the kernel's last minute
    profile: str = ""  # a shipped one. With none, the tests learn one
    port_faults: bool = True  # false where they would only repeat those of the machine that it is like
    job: Job = field(default_factory=Job)

    @property
    def host(self):
        """As a gate sees it."""
        return structs.replace(self, job=Job())

    @property
    def jobs_gpus(self):
        return {key: gpu for key, gpu in self.gpus.items() if self.job.gpus is None or key in self.job.gpus}

    @property
    def all_adapters(self):
        found = dict(self.adapters)
        for name, adapter in self.adapters.items():
            for number in range(1, adapter.functions + 1):
                function = structs.replace(adapter, at=f"{adapter.at[:-1]}{number}", function_of=name, functions=0)
                found[f"mlx5_{len(found)}"] = function
        return found


def merged(base, changes):
    tables = (key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict))
    return base | changes | {key: merged(base[key], changes[key]) for key in tables}


def _table(name):
    table = read_table(FOLDER / "machines" / f"{name}.toml")
    return merged(_table(table.pop("like")) if "like" in table else {"parts": read_table(FOLDER / "parts.toml")}, table)


@functools.cache
def load(name):
    table = _table(name)
    parts = table.pop("parts")

    def whole(device):
        return merged(whole(parts[device["part"]]), device) if "part" in device else device

    for kind in table.keys() & {"gpus", "adapters", "others"}:
        table[kind] = {key: whole(device) for key, device in table[kind].items()}
    return as_record(table, Machine)
