"""All that rules know of a maker of GPUs: its words, its commands, and how to read what its probe found."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from preflight.agent.records.gpu import Gpu, GpuBus, KernelLog, Reading, VendorName, Xid
from preflight.agent.records.node import Survey
from preflight.agent.records.ranks import Torch
from preflight.job.profile import XidClass
from preflight.models.defect import Defect
from preflight.models.settings import Version
from preflight.models.visibility import Visibility

REBOOT = "drain and reboot the node"
LEAVE_IT_OUT = "leave this node out, or use --backend gloo for a job on CPUs"


class DriverReading(Protocol):
    driver: str | None  # its version
    gpus: list[Gpu]
    unfinished: str | None


class Circumstances(NamedTuple):
    """What tells a driver that is broken from one that the job wasn't given."""

    container: bool
    confined: bool
    on_the_bus: bool  # there are GPUs
    expected: bool  # --gpus or the profile says that there are
    peers_have_gpus: bool


class DirectRdma(NamedTuple):
    """How the vendor's collective library lets an adapter reach GPU memory."""

    marks: Mapping[str, tuple[Version, Version]]  # of peer memory, and the releases that know each
    module: str
    dma_buf_by_default: bool
    lacking: Sequence[str]  # parts of the names of GPUs that can't
    fix: str
    also_by_symbol: bool = False  # the library looks for peer memory among the kernel's symbols too


class Vendor(ABC):
    key: VendorName
    name: str
    probe: str  # the field of Survey that has its driver's word
    module: str  # of the kernel
    source: str  # as in "NVML lists 8 GPUs"
    runtime: str  # as in "CUDA does not start"
    platform: str  # as in "a CUDA build of torch"
    library: str  # of collectives
    link: str  # between GPUs
    event: str  # in the kernel log
    events_guide: str  # what to do about one that proves nothing
    diagnostic: str  # the command that tests a GPU at length
    watch_links: str  # the one that shows errors between GPUs
    set_partitions: str
    give_a_pod_gpus: str  # all of them, without taking them from the jobs
    reinstall_torch: str
    match_library: str  # to torch
    only_this_gpu: str  # the variable that takes a UUID
    direct_rdma: DirectRdma
    own_settings: Collection[str] = ()  # NCCL_ variables that its library reads, whatever NCCL does
    own_values: Collection[str] = ()  # likewise, as NAME=VALUE

    @abstractmethod
    def is_in_sight(self, facts: Survey) -> bool:
        """Whether the node has its GPUs, or its driver."""

    @abstractmethod
    def makes(self, model: str) -> bool: ...

    @abstractmethod
    def reading(self, facts: Survey) -> DriverReading | None: ...

    @abstractmethod
    def has_started(self, facts: Survey) -> bool:
        """Whether the driver is at hand. If not, `why_not` says why."""

    @abstractmethod
    def why_not(self, facts: Survey, where: Circumstances) -> Defect: ...

    @abstractmethod
    def own_gpus(self, facts: Survey) -> list[Gpu]: ...

    @abstractmethod
    def denies_gpus(self, facts: Survey) -> bool:
        """Whether this process is known to be kept from some."""

    @abstractmethod
    def withholds_gpus(self, facts: Survey, bus: GpuBus, enclosed: bool) -> bool:
        """Whether a container or a job seems to have been given only some."""

    @abstractmethod
    def loss(self, gpu: Gpu) -> Defect | None:
        """Worded to follow the GPU's name."""

    @abstractmethod
    def silence(self, gpu: Gpu, reading: Reading, beside: list[Gpu]) -> str | None:
        """Why the GPU gave no such reading, unless that is because it offers none."""

    @abstractmethod
    def lacks(self, gpu: Gpu, reading: Reading) -> bool:
        """Whether the driver has said that the GPU has no such thing, and didn't merely fail to tell."""

    @abstractmethod
    def is_socketed(self, gpu: Gpu) -> bool:
        """On a board that links its GPUs, and not a card."""

    @abstractmethod
    def visible(self, env: Mapping[str, str], facts: Survey) -> Visibility: ...

    @abstractmethod
    def events(self, log: KernelLog) -> list[Xid]: ...

    @abstractmethod
    def classify(self, event: Xid, gpu: Gpu | None) -> XidClass: ...

    @abstractmethod
    def exports_dma_buf(self, facts: Survey) -> bool: ...

    @abstractmethod
    def reset_advice(self, gpu: Gpu) -> str: ...

    @abstractmethod
    def status_command(self, gpu: Gpu) -> str:
        """That shows its clocks, power and temperatures."""

    def runs(self, torch: Torch) -> bool:
        return torch.vendor == self.key

    def after_ecc_errors(self, gpu: Gpu) -> str:
        return self.reset_advice(gpu)

    def needs_passthrough(self, facts: Survey) -> bool:
        """Whether an IOMMU that translates is a risk even where the GPUs have links of their own."""
        return False

    def host_wishes(self, facts: Survey) -> list[Defect]:
        """Settings of the host's memory without which its library is slower."""
        return []

    def job_wishes(self, env: Mapping[str, str], gpus: list[Gpu], library: Version) -> list[Defect]:
        """Likewise, of the job's variables."""
        return []
