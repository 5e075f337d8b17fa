"""A row of faults.toml, and the words by which it picks machines."""

import msgspec
from msgspec import Struct

from preflight.job.tables import as_record, read_table
from tests.gallery.machine import FOLDER, Machine, merged


class Expected(Struct, kw_only=True):
    finds: list[str]  # each as "check status blame"
    says: str = ""  # a pattern in the summary of the first
    fix: str = ""
    unseen: str = ""  # a check that can't tell from here, and so must not pass


class But(Expected):
    where: list[str]


class Fault(Expected):
    needs: list[str] = []
    unless: list[str] = []
    part: str = ""  # of the GPU to spoil, if not the job's last
    gpu: dict = {}
    every_gpu: dict = {}
    port: dict = {}  # the compute adapter nearest that GPU
    machine: dict = {}
    log: list[str] = []
    but: list[But] = []

    def applies_to(self, machine):
        has = traits(machine)
        if self.concerns_peers and not (machine.port_faults or "amd" in self.needs):
            return False
        return (
            all(has[word] for word in self.needs) and not any(map(has.__getitem__, self.unless)) and self._gpu(machine)
        )

    @property
    def concerns_peers(self):
        """Whether what the nodes measure between them can change."""
        return bool(self.port or self.machine.keys() & {"adapters", "job"})

    def _gpu(self, machine):
        keys = [key for key, gpu in machine.jobs_gpus.items() if self.part in ("", gpu.part)]
        return keys and keys[-1]

    def _port(self, machine):
        path = machine.gpus[self._gpu(machine)].path
        compute = {name: adapter.path for name, adapter in machine.adapters.items() if adapter.compute}
        return max(reversed(compute), key=lambda name: len({*path} & {*compute[name]}), default="")

    def spelled(self, text, machine):
        bus, port = machine.gpus[self._gpu(machine)].bus_id, self._port(machine)
        ports = [name for name, adapter in machine.all_adapters.items() if port in (name, adapter.function_of)]
        switch = next((other.bus_id for other in machine.others.values() if other.part == "nvswitch"), "")
        return text.format(bus=bus, slot=bus[:-2], port=rf"({'|'.join(ports)})\b", switch=switch)

    def planted_on(self, machine):
        changes = {
            "gpus": merged(dict.fromkeys(machine.gpus, self.every_gpu), {self._gpu(machine): self.gpu}),
            "adapters": {self._port(machine): self.port} if self.port else {},
            "log": [self.spelled(line, machine) for line in self.log],
        }
        return as_record(merged(merged(msgspec.to_builtins(machine), changes), self.machine), Machine)

    def expected(self, machine, view):
        words = {"alone": False, "group": False, "gate": False, view: True, "profile": view in ("profile", "gate")}
        words |= traits(machine)
        but = next((each for each in reversed(self.but) if all(words[word] for word in each.where)), None)
        return (
            Expected(finds=but.finds, says=but.says or self.says, fix=but.fix or self.fix, unseen=but.unseen)
            if but
            else self
        )


def traits(machine):
    job, answers = machine.job, list(machine.jobs_gpus.values())[-1].nvml
    compute = [adapter for adapter in machine.adapters.values() if adapter.compute]
    layers = {adapter.layer for adapter in compute}
    reads_the_log = job.root and not job.in_container and machine.driver.module != "none"
    return {
        "nvidia": machine.driver.vendor == "nvidia",
        "amd": machine.driver.vendor == "amd",
        "xgmi": any(gpu.xgmi for gpu in machine.gpus.values()),  # whose state the driver tells
        "module": machine.driver.module != "none",
        "recovery": answers.get("Field230") == "0",
        "ecc": "TotalEccErrors" in answers,
        "nvlink": "1" in answers.get("NvLinkState", ""),
        "nvswitch": any(other.part == "nvswitch" for other in machine.others.values()),
        "rack": any("imex" in path for path in machine.files),
        "mig": any("MigDevices" in gpu.nvml for gpu in machine.gpus.values()),
        "mps": any("nvidia-cuda-mps-server" in gpu.processes for gpu in machine.gpus.values()),
        "several-gpus": len(machine.gpus) > 1,
        "some-gpus": job.gpus is not None,
        "chosen-gpus": "CUDA_VISIBLE_DEVICES" in job.env,
        "virtual": machine.virtual,
        "container": job.in_container,
        "pod": job.within == "pod",
        "log": reads_the_log,
        "no-log": not reads_the_log,
        "rdma": bool(layers),
        "verbs": bool(layers & {"InfiniBand", "Ethernet"}),
        "infiniband": "InfiniBand" in layers,
        "roce": "Ethernet" in layers,
        "one-port": len(compute) == 1,
        "efa": "EFA" in layers,
        "rails": len({adapter.network for adapter in compute}) > 1,
        "storage": any(adapter.network == "storage" for adapter in machine.adapters.values()),
        "named-ports": "NCCL_IB_HCA" in job.env,
        "plugin": bool(job.plugin),
    }


FAULTS = {name: as_record(row, Fault) for name, row in read_table(FOLDER / "faults.toml").items()}
FAULTS |= {
    name: as_record(row | {"needs": ["amd", *row.get("needs", [])]}, Fault)
    for name, row in read_table(FOLDER / "faults-amd.toml").items()
}
