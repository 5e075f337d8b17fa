"""What healthy lines tell of the job, and the faults that show only when those lines are compared."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from preflight.agent.records.gpu import VendorName
from preflight.explain.model import Cause, Evidence
from preflight.explain.patterns import UNEXPLAINED, Clue, LinePattern, Signature, Weight
from preflight.explain.signatures.sockets import CUT_OFF_FROM_MASTER, LEADS_NOWHERE
from preflight.explain.speaker import Speaker

_WORLD = [LinePattern(r"nranks (\d{1,7}) cudaDev"), LinePattern(r"world_size ?[=:] {0,2}(\d{1,7})\b")]
_GLOO_PEERS = LinePattern(r"Expected number of connected peer ranks is : (\d{1,7})")
_VERSION = LinePattern(r"NCCL version (\d\.\d{1,2}\.\d{1,2})")
_RCCL_VERSION = LinePattern(r"RCCL version (?:: )?(\d\.\d{1,2}\.\d{1,2})")
_INTERFACE = LinePattern(r"Bootstrap ?: Using (?:\[0\])?(\S{1,80})")
_OLD_INTERFACE = LinePattern(r"NET : Using interface (\S{1,80})")
_NETWORK = LinePattern(r"Using (?:internal )?network (\w{1,12})")
_CONNECTED = [LinePattern(r"Init COMPLETE"), LinePattern(r"Connected all rings")]
_NODES = LinePattern(r"nnodes[ =:]{1,3}(\d{1,5})\b")
_NO_RDMA = [LinePattern(r"NET/IB : No device found"), LinePattern(r"Failed to open libibverbs")]
_RDMA_MEANT = [
    LinePattern(r"NCCL_IB_HCA set"),
    LinePattern(r"NCCL_IB_DISABLE set by environment to 0"),
    LinePattern(r"NET/Socket : Using.{0,300}\]ib"),
    LinePattern(r"Bootstrap ?: Using (?:\[0\])?ib"),
    LinePattern(r"NET : Using interface ib"),
    LinePattern(r"NET/IB : Using"),
    LinePattern(r"NCCL_IB_(?:GID_INDEX|TC|SL) set"),
    LinePattern(r"Link.layer: {0,30}InfiniBand"),
]
_TORCHRUN = [
    LinePattern(r"local_rank: \d{1,3} ?[()]"),
    LinePattern(r"Setting OMP_NUM_THREADS"),
    LinePattern(r"Sending process \d{1,8} closing signal"),
]
# Lines of launchers that put all ranks' output in one place.
_GATHERED = [
    LinePattern(r"srun: (?:error|Job step|First task)"),
    LinePattern(r"mpirun (?:detected|noticed) that"),
    LinePattern(r"distributed_backend="),
]
TRAINING = LinePattern(r"loss['\x22]?[ :=]{1,3}\d")
_MASTER_LISTENS = LinePattern(r"clients joined")
PATTERNS = [
    *(_VERSION, _RCCL_VERSION, _INTERFACE, _NETWORK, *_WORLD, _GLOO_PEERS, _NODES, _OLD_INTERFACE, *_CONNECTED),
    *(*_NO_RDMA, *_RDMA_MEANT, *_TORCHRUN, *_GATHERED, TRAINING, _MASTER_LISTENS),
]

_NO_CONTACT: tuple[Cause, ...] = (*UNEXPLAINED, "unreachable")
_VERSIONS_DIFFER = Signature("version-mismatch", Weight.HINT, explains=(*_NO_CONTACT, "desync"))
_LOCAL_ONLY = Signature("wrong-interface", Weight.HINT, own_fault=True, explains=(*_NO_CONTACT, "killed"))
_FELL_BACK = Signature("rdma-fallback", Weight.HINT, own_fault=True, explains=("none",))
_NETWORKS_DIFFER = Signature("rdma-fallback", Weight.HINT, own_fault=True, explains=(*_NO_CONTACT, "desync"))
_MAX_PER_PATTERN = 20_000
# ROCm's torch and RCCL say CUDA and NCCL too, so those words tell nothing.
_MARKS: dict[VendorName, re.Pattern[str]] = {
    "nvidia": re.compile(r"NVRM|\+cuda|CUDA (?:error|out of)|libcuda"),
    "amd": re.compile(r"\bHIP |HIP_VIS|hip[A-Z]|RCCL|rccl/|amdgpu|HSA_STATUS|ROCk|rocBLAS|/dev/kfd|by GPU node"),
}


def _vendors_in(line: str) -> Iterator[VendorName]:
    return (vendor for vendor, marks in _MARKS.items() if marks.search(line))


class Setting:
    def __init__(self) -> None:
        self.world_size = 0
        self.host_of_rank: dict[int, str] = {}
        self._backends: set[str] = set()
        self._vendors: set[VendorName] = set()
        self._hosts: set[str] = set()
        self._several_tasks = self._task_is_not_rank = False
        self._seen: dict[LinePattern, dict[tuple[str | None, str], Evidence]] = defaultdict(dict)

    @property
    def tasks_start_ranks(self) -> bool:
        """Whether srun's or mpirun's tasks are launchers themselves."""
        return self._task_is_not_rank or self._saw(_TORCHRUN)

    @property
    def gathers_all_ranks(self) -> bool:
        return self._saw(_GATHERED)

    @property
    def shows_training(self) -> bool:
        return self._saw([TRAINING])

    @property
    def uses_only_gloo(self) -> bool:
        return self._backends == {"gloo"}

    def vendor(self, deciding: list[Clue]) -> VendorName | None:
        """Whose GPUs the job had: by the lines that decide, or else by the whole log."""
        named = {vendor for clue in deciding for vendor in _vendors_in(clue.evidence.text)} or self._vendors
        return min(named) if len(named) == 1 else None

    def note_backend(self, line: str) -> None:
        lowered = line.lower()
        self._backends.update(backend for backend in ("gloo", "nccl") if backend in lowered)
        self._vendors.update(_vendors_in(line))

    def note(self, pattern: LinePattern, found: re.Match[str], speaker: Speaker, evidence: Evidence) -> None:
        value = found[found.re.groups] if found.re.groups else ""
        if len(self._seen[pattern]) < _MAX_PER_PATTERN:
            self._seen[pattern].setdefault((speaker.host, value), evidence)
        if pattern in _WORLD:
            self.world_size = max(self.world_size, int(value))
        elif pattern is _GLOO_PEERS:
            self.world_size = max(self.world_size, int(value) + 1)

    def place(self, speaker: Speaker) -> None:
        if speaker.host and len(self._hosts) < _MAX_PER_PATTERN:
            self._hosts.add(speaker.host.partition(".")[0] if speaker.host[0].isalpha() else speaker.host)
        self._several_tasks |= bool(speaker.task)
        self._task_is_not_rank |= None not in (speaker.rank, speaker.task) and speaker.rank != speaker.task
        if speaker.rank is not None and speaker.host:
            self.host_of_rank[speaker.rank] = speaker.host

    @property
    def has_several_nodes(self) -> bool:
        counted = any(int(nodes) > 1 for _, nodes in self._seen[_NODES])
        return counted or len(self._hosts) > 1 or self._several_tasks

    def refutes(self, clue: Clue) -> bool:
        if clue.signature is CUT_OFF_FROM_MASTER:  # unless the master is there, its address is as likely to be wrong
            return not self._saw([_MASTER_LISTENS])
        # An adapter that can't be opened is no fall-back, if NCCL then finds others.
        networks = {network for _, network in self._seen[_NETWORK]}
        hinted = clue.signature.cause == "rdma-fallback" and clue.signature.weight is Weight.HINT
        return hinted and bool(networks) and "Socket" not in networks

    def clues(self) -> Iterator[Clue]:
        banners = self._seen[_VERSION] | self._seen[_RCCL_VERSION]
        versions = {version: evidence for (_, version), evidence in banners.items()}
        if len(versions) > 1:
            yield from (Clue(_VERSIONS_DIFFER, evidence, Speaker()) for evidence in versions.values())
        for pattern in () if self._saw(_CONNECTED) else (_INTERFACE, _OLD_INTERFACE):
            if len({host for host, _ in self._seen[pattern]} - {None}) > 1:
                yield from self._where(pattern, re.compile(LEADS_NOWHERE).match, _LOCAL_ONLY)
        networks = {network for _, network in self._seen[_NETWORK]}
        if len(networks) > 1:
            yield from self._where(_NETWORK, "Socket".__eq__, _NETWORKS_DIFFER)
        elif networks <= {"Socket"} and self._saw(_RDMA_MEANT):  # without that, this is just an Ethernet cluster
            for pattern in _NO_RDMA:
                yield from self._where(pattern, lambda _: True, _FELL_BACK)

    def _saw(self, patterns: list[LinePattern]) -> bool:
        return any(self._seen[pattern] for pattern in patterns)

    def _where(self, pattern: LinePattern, is_bad: Callable[[str], object], signature: Signature) -> Iterator[Clue]:
        for (host, value), evidence in self._seen[pattern].items():
            if is_bad(value):
                yield Clue(signature, evidence, Speaker(host=host))
