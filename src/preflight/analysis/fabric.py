"""What each RDMA port reached, and so how the nodes' rails are joined."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from preflight.analysis import ports
from preflight.analysis.attribution import Pair
from preflight.analysis.view import Cluster, Node, lasting
from preflight.facts import RdmaTrial
from preflight.models.settings import integer

OTHER_LAYER = "another link layer"  # in place of an error, between ports that could never connect


class Fabric:
    """What reached what. Adapters' names play no part."""

    def __init__(self, cluster: Cluster, hosts: list[str], trials: list[RdmaTrial] | None = None) -> None:
        self._nodes = {host: cluster.all_nodes[host] for host in hosts}
        latest = {(trial.a, trial.b): trial for trial in (cluster.measurements.rdma if trials is None else trials)}
        self.trials = {(a, b): trial for (a, b), trial in latest.items() if a in self._nodes and b in self._nodes}
        self.results: dict[Pair, bool] = {ends: not self.unserved(trial) for ends, trial in self.trials.items()}

    @cached_property
    def matter(self) -> dict[str, set[str]]:
        return {host: {nic.name for nic in ports.ports_that_matter(node)} for host, node in self._nodes.items()}

    @cached_property
    def trials_of(self) -> dict[str, list[RdmaTrial]]:
        """For each host that had any."""
        found = defaultdict(list)
        for trial in self.trials.values():
            for host in {trial.a, trial.b}:
                found[host].append(trial)
        return dict(found)

    def tried_ports(self, host: str) -> list[str]:
        sides = (trial.ports_a if trial.a == host else trial.ports_b for trial in self.trials_of.get(host, ()))
        return list(dict.fromkeys(port for side in sides for port in side))

    def _errors(self, host: str) -> dict[str, Counter[str | None]]:
        """By port. None counts what got through."""
        errors: dict[str, Counter[str | None]] = defaultdict(Counter)
        for trial in self.trials_of.get(host, ()):
            for near, far, error in _links(trial):
                for owner, port in ((trial.a, near), (trial.b, far)):
                    if owner == host:
                        errors[port][error] += 1
        return errors

    def unserved(self, trial: RdmaTrial) -> list[str]:
        """Ports that matter and reach nothing on the other node, unless that node simply has fewer rails."""
        if _is_flawless(trial):
            return []
        working = _working(trial)
        mine = self.matter[trial.a].intersection(trial.ports_a)
        theirs = self.matter[trial.b].intersection(trial.ports_b)
        sides = ((mine, {near for near, _ in working}), (theirs, {far for _, far in working}))
        rails = min(len(mine), len(theirs))
        return sorted({port for ports, served in sides if len(ports & served) < rails for port in ports - served})

    def dead_ports(self, host: str) -> list[str]:
        if all(map(_is_flawless, self.trials_of.get(host, ()))):
            return []
        return [port for port, errors in self._errors(host).items() if None not in errors]

    def why(self, host: str, ports: list[str]) -> str:
        errors = sum(map(self._errors(host).__getitem__, ports), Counter[str | None]())
        return next((error for error, _ in errors.most_common() if error and error != OTHER_LAYER), OTHER_LAYER)

    @property
    def rails_are_separate(self) -> bool:
        """Whether two ports that each reach the other's node don't reach each other."""
        return self._separate(self.matter)

    def _separate(self, among: Mapping[str, set[str]]) -> bool:
        def between(trial: RdmaTrial) -> bool:
            working = _working(trial)
            mine, theirs = among[trial.a] & {near for near, _ in working}, among[trial.b] & {far for _, far in working}
            return any(error not in (None, OTHER_LAYER) and a in mine and b in theirs for a, b, error in _links(trial))

        return any(between(trial) for (a, b), trial in self.trials.items() if a != b and not _is_flawless(trial))

    @cached_property
    def crossed(self) -> dict[Pair, list[tuple[str, str]]]:
        """For each pair that can talk, the ports that NCCL would join, and that reach only other ports of the peer."""
        return {(a, b): self._crossed(trial) for (a, b), trial in self.trials.items() if self.results[a, b] and a != b}

    def _crossed(self, trial: RdmaTrial) -> list[tuple[str, str]]:
        """NCCL doesn't look for the port that answers. It joins those that have the same place in their nodes."""
        a, b = self._nodes[trial.a], self._nodes[trial.b]
        if _is_flawless(trial) or integer(a.env.get("NCCL_IB_SUBNET_AWARE_ROUTING"), 0):
            return []
        working = _working(trial)
        counterparts = list(zip(_by_rank(a), _by_rank(b), strict=False))
        if _by_address(a).keys() == _by_address(b).keys() and gpu_slots(a) == gpu_slots(b):
            counterparts += [([name], [_by_address(b)[address]]) for address, name in _by_address(a).items()]
        alive_a, alive_b = {near for near, _ in working}, {far for _, far in working}
        found = []
        for mine, theirs in counterparts:
            wanted = [(near, far) for near in mine for far in theirs if near in alive_a and far in alive_b]
            found += wanted[:1] if working.isdisjoint(wanted) else []
        return list(dict.fromkeys(found))

    @cached_property
    def missing_rails(self) -> dict[str, set[tuple[str, str]]]:
        """By host, the peers and their ports for whose rail it has no port. With routed rails that only costs speed."""
        found: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for (a, b), trial in self.trials.items():
            if _is_flawless(trial):
                continue
            working = _working(trial)
            for host, peer, served in ((a, b, {far for _, far in working}), (b, a, {near for near, _ in working})):
                node, stranded = self._nodes[host], self.matter[peer] - served
                if not (working and stranded):
                    continue
                has_fewer = self.results[a, b] and node.ranks == self._nodes[peer].ranks
                if has_fewer or len(stranded) <= len(ports.down_beside(node, ports.job_gpus(node))):
                    found[host] |= {(peer, port) for port in stranded}
        return dict(found) if found and self._separate(self._for_any_gpu()) else {}

    def _for_any_gpu(self) -> dict[str, set[str]]:
        """A job with few GPUs has too few ports to show how the rails are joined."""
        near = {host: ports.beside(ports.bus_gpus(node), node.open_rdma_ports) for host, node in self._nodes.items()}
        return {host: {nic.name for nic in near[host]} or self.matter[host] for host in near}


@lasting
def gpu_slots(node: Node) -> tuple[int, ...]:
    """By local rank, its GPU's place on the bus."""
    return tuple(map(ports.bus_gpus(node).index, ports.job_gpus(node)))


def _by_rank(node: Node) -> list[list[str]]:
    """The ports on each rank's own switch."""
    return [[nic.name for nic in nics] for nics in ports.nearest_by_rank(node)]


@lasting
def _by_address(node: Node) -> dict[tuple[str, int], str]:
    placed = (nic for nic in ports.preferred_ports(node) if nic.adapter.pci_path)
    return {(nic.adapter.pci_path[-1], nic.port.number): nic.name for nic in placed}


def _is_flawless(trial: RdmaTrial) -> bool:
    """As nearly all are, and then there is nothing to work out."""
    return trial.errors == [[None] * len(trial.ports_b)] * len(trial.ports_a)


def _working(trial: RdmaTrial) -> set[tuple[str, str]]:
    return {(near, far) for near, far, error in _links(trial) if error is None}


def _links(trial: RdmaTrial) -> Iterator[tuple[str, str, str | None]]:
    for near, row in zip(trial.ports_a, trial.errors, strict=True):
        for far, error in zip(trial.ports_b, row, strict=True):
            yield near, far, error
