"""The addresses that the job would use between nodes, and what dialling them showed.

The coordinator asks this what to dial, and the network checks ask it what came of that.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from preflight.agent.records.network import Address
from preflight.analysis import attribution
from preflight.analysis.attribution import Pair
from preflight.analysis.findings import Unknown
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import Connection
from preflight.models import interfaces, mpi
from preflight.models.interfaces import Choice

Addresses = Mapping[str, Address]  # by host

_MAX_ALTERNATIVES = 6


@dataclass(frozen=True)
class Alternative:
    value: str  # of the backend's SOCKET_IFNAME
    addresses: Addresses


class Routes:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.nccl = cluster.backend == "nccl"
        self.variable = "NCCL_SOCKET_IFNAME" if self.nccl else "GLOO_SOCKET_IFNAME"
        self.choices: dict[str, Choice] = {}
        for node in cluster.nodes:
            with contextlib.suppress(Unknown):
                if node.context:  # without its identity, nobody can tell that the right peer answered
                    self.choices[node.name] = node.nccl_choice if self.nccl else node.gloo_choice
        self.addresses = {host: choice.first for host, choice in self.choices.items() if choice.first}

    @cached_property
    def _latest(self) -> dict[tuple[str, str, str], Connection]:
        return {(tried.source, tried.target, tried.ip): tried for tried in self.cluster.measurements.connections}

    def connection(self, source: str, target: str, address: Address) -> Connection | None:
        return self._latest.get((source, target, address.ip))

    def connections(self, addresses: Addresses) -> Iterator[Connection]:
        for tried in self._latest.values():
            if tried.source in addresses and tried.target in addresses and addresses[tried.target].ip == tried.ip:
                yield tried

    def results(self, addresses: Addresses) -> dict[Pair, bool]:
        """A pair works if both directions do."""
        return self._of_the_job if addresses == self.addresses else self._results(addresses)

    @cached_property
    def _of_the_job(self) -> dict[Pair, bool]:
        return self._results(self.addresses)

    def _results(self, addresses: Addresses) -> dict[Pair, bool]:
        outcomes: dict[Pair, list[bool]] = defaultdict(list)
        for tried in self.connections(addresses):
            outcomes[attribution.pair(tried.source, tried.target)].append(tried.outcome == "ok")
        return {ends: all(worked) for ends, worked in outcomes.items() if len(worked) == 2 or not all(worked)}

    def full_size_results(self, addresses: Addresses) -> dict[Pair, bool]:
        connected = self.results(addresses)
        results: dict[Pair, bool] = {}
        for tried in self.connections(addresses):
            ends = attribution.pair(tried.source, tried.target)
            if connected.get(ends) and tried.full_size_arrived is not None:
                results[ends] = results.get(ends, True) and tried.full_size_arrived
        return results

    def extras(self, host: str) -> tuple[Address, ...]:
        """Addresses besides the first that may carry the job's traffic. With RDMA, none does."""
        return () if self.uses_rdma(host) else self.choices[host].addresses[1:]

    def rails(self, host: str) -> tuple[Address, ...]:
        return (self.addresses[host], *self.extras(host)) if host in self.addresses else ()

    def uses_rdma(self, host: str) -> bool:
        node = self.cluster.all_nodes[host]
        return self.nccl and (bool(node.open_rdma_ports) or node.has_efa)

    def twins(self, host: str) -> set[str]:
        """Interfaces that the job leaves out, on the subnet of the one that it takes."""
        own, taken = self.addresses[host], {interfaces.device(address) for address in self.choices[host].addresses}
        others = (other for other in self.cluster.all_nodes[host].network.addresses if other.ip != own.ip)
        network = interfaces.subnet(own)
        return {interfaces.device(other) for other in others if interfaces.subnet(other) == network} - taken

    def own_addresses(self, host: str) -> list[Address]:
        """Where a node's ranks dial each other. On a lone node loopback follows, which would serve as well."""
        node, address = self.cluster.all_nodes[host], self.addresses[host]
        if node.ranks < 2:
            return []
        return [address] if self.cluster.multi_node else [address, interfaces.LOOPBACK]

    def mpi_uses_tcp(self, node: Node) -> bool:
        return bool(node.job.mpi_version) and mpi.allows(node.env, "btl", "tcp") and mpi.allows(node.env, "pml", "ob1")

    def mpi_addresses(self, host: str) -> list[Address]:
        """All that Open MPI might take, since one that works must be found if its own choice doesn't."""
        node = self.cluster.all_nodes[host]
        addresses = node.network.addresses if self.mpi_uses_tcp(node) else []
        return [address for address in addresses if address.running and ":" not in address.ip]

    @cached_property
    def neighbours(self) -> dict[str, set[str]]:
        hosts = list(self.choices)
        return {host: {hosts[at - 1], hosts[(at + 1) % len(hosts)]} - {host} for at, host in enumerate(hosts)}

    @cached_property
    def shared_ips(self) -> set[str]:
        """Addresses that several machines have, as every Docker host has 172.17.0.1."""
        machines = {(address.ip, node.context.identity) for node in self._nodes for address in node.network.addresses}
        return {ip for ip, owners in Counter(ip for ip, _ in machines).items() if owners > 1}

    @cached_property
    def of_another_family(self) -> list[str]:
        """Hosts that Gloo would not connect with the others. NCCL takes either family."""
        return [] if self.nccl else interfaces.of_the_rarer_family(self.addresses)

    @cached_property
    def strays(self) -> dict[str, str]:
        """By host, the twin that its route to a peer leaves by."""
        ways = {(tried.source, tried.leaves_by) for tried in self.connections(self.addresses) if tried.leaves_by}
        return {host: way for host, way in sorted(ways) if way in self.twins(host) and not self.uses_rdma(host)}

    @cached_property
    def alternatives(self) -> list[Alternative]:
        """Values that give every node an address that might be reachable, the most promising first."""
        found = []
        for names in self._name_sets():
            # Exact names, because `eth1` also matches eth10.
            value = "=" + ",".join(names) if self.nccl else names[0]
            firsts = {node.name: self._choice_with(node, value).first for node in self._nodes}
            addresses = {host: first for host, first in firsts.items() if first and self._promising(first)}
            fit_for_gloo = len(names) == 1 and not interfaces.of_the_rarer_family(addresses)
            if len(addresses) == len(firsts) and (self.nccl or fit_for_gloo):
                found.append(Alternative(value, addresses))
        return sorted(found, key=self._preference)[:_MAX_ALTERNATIVES]

    @cached_property
    def suggestion(self) -> Alternative | None:
        """The best alternative that was tried between the nodes, and worked on every one."""
        for alternative in self.alternatives:
            results = self.results(alternative.addresses)
            tried = all(ends in results for ends in attribution.first_pairs(list(alternative.addresses)))
            if tried and all(results.values()):
                return alternative
        return None

    def master_address(self, host: str) -> Address | None:
        """On the job's interface. A name that resolves to 127.0.1.1 gives none, so then one that was seen to work."""
        address = self.addresses.get(host)
        if address and self.choices[host].by_name and interfaces.is_loopback(address.ip) and self.suggestion:
            return self.suggestion.addresses[host]
        return address

    @property
    def _nodes(self) -> list[Node]:
        return [self.cluster.all_nodes[host] for host in self.choices]

    def _promising(self, address: Address) -> bool:
        local = interfaces.is_loopback(address.ip) or interfaces.is_link_local(address.ip)
        return address.running and not local and address.ip not in self.shared_ips

    def _name_sets(self) -> list[tuple[str, ...]]:
        """An interface that every node has; or those on a subnet that every node is on, whatever their names."""
        hosts: dict[object, set[str]] = defaultdict(set)
        names: dict[object, set[str]] = defaultdict(set)
        for node in self._nodes:
            for address in filter(self._promising, node.network.addresses):
                for key in (address.interface, interfaces.subnet(address)):
                    hosts[key].add(node.name)
                    names[key].add(address.interface)
        return list(dict.fromkeys(tuple(sorted(names[key])) for key in hosts if len(hosts[key]) == len(self.choices)))

    def _choice_with(self, node: Node, value: str) -> Choice:
        if self.nccl:
            return interfaces.nccl_choice(node.network.addresses, node.env | {self.variable: value}, node.nccl_version)
        return interfaces.gloo_choice(node.network.addresses, None, value)

    def _preference(self, alternative: Alternative) -> tuple[bool, bool, int]:
        host, address = next(iter(alternative.addresses.items()))
        interface = self.cluster.all_nodes[host].network.interfaces[address.interface]
        overlay = address.interface.startswith(("flannel", "cni", "cali", "cilium", "tun", "vxlan", "wg", "tailscale"))
        return overlay, not interface.physical, -(interface.megabits or 0)


@remembered
def routes_of(cluster: Cluster) -> Routes:
    return Routes(cluster)
