"""What to say when a failed all-reduce passes with one of NCCL's paths turned off."""

from preflight.agent.records.ranks import SWITCHES
from preflight.analysis import switches
from preflight.analysis.findings import NODE, Finding
from preflight.explain.model import Explanation
from preflight.facts import Round
from preflight.job.hosts import fold
from preflight.models.vendors.vendor import Vendor

_ACS = "turn off PCIe ACS (lspci -vvv shows SrcValid+) and the IOMMU's translation (iommu=pt), on bare metal"
_FABRIC = "check the adapters, their driver or plugin, and the fabric"
_REPAIRS = {
    switches.MNNVL: "check IMEX with nvidia-imex-ctl -N, and that the job has an IMEX channel",
    switches.NVLS: "restart nvidia-fabricmanager and reset the GPUs, or use a newer NCCL",
    switches.GPUDIRECT: _ACS + ", and check that {vendor.direct_rdma.module} fits the driver",
    switches.PEER_TO_PEER: _ACS + "; with {vendor.link}, read {vendor.watch_links}",
    switches.HOST_BUFFERS: "use a newer {vendor.library}, and in Docker allow NUMA calls with --cap-add SYS_NICE",
    switches.SHARED_MEMORY: "give all ranks of a node one /dev/shm that is large enough",
    switches.RDMA: _FABRIC,
    switches.IB: _FABRIC,
}


def cure_for_all(counted: list[Round]) -> str | None:
    """The switch with which every group that tried any has passed."""
    cures = {round_.switch if round_.passed else None for round_ in switches.tried_on(counted[0].hosts, counted)}
    return cures.pop() if len(cures) == 1 else None


def with_cure(
    finding: Finding,
    cause: Explanation | None,
    counted: list[Round],
    whole_job: bool,
    for_all: str | None,
    vendor: Vendor,
) -> Finding:
    """The blame stays. `whole_job` is whether no hosts are left that could run without the switch."""
    tried = switches.tried_on(finding.hosts, counted)
    cures = {round_.switch if round_.passed else None for round_ in tried}
    if len(cures) == 1 and (cure := cures.pop()):
        finding.summary = f"{SWITCHES[cure]} is broken, as it passes with {cure}: {finding.summary}"
        finding.evidence["broken path"] = SWITCHES[cure]
        drain = "drain the node; " if finding.blame is NODE and not whole_job else ""
        repair = cause.fix if cause else drain + _REPAIRS[cure].format(vendor=vendor)
        finding.fix = repair if cure in repair else f"{repair}. Until then, set {cure}, which is slower"
        if whole_job and cure == for_all:
            name, _, value = cure.partition("=")
            finding.suggested_env = {name: value}
        return finding
    if cured := [f"{fold(round_.hosts)} with {round_.switch}" for round_ in tried if round_.passed]:
        finding.evidence["passes on"] = ", ".join(cured[:4])
    if uncured := {round_.hosts for round_ in tried if not round_.passed}:
        in_vain = dict.fromkeys(each.switch for each in counted if each.switch and each.hosts in uncured)
        finding.evidence["still fails with"] = " ".join(in_vain)
    return finding
