"""From bad flows on one rail to the parts of the fabric that explain them.

A flow passes through parts: a port at each end, their leaves, and the uplinks between those. One good flow clears all
of its parts. Of the others, the one that explains the most bad flows is named first, and of equal ones the smallest.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from preflight.analysis.pairing import Way
from preflight.analysis.wiring import Chain


class Element(Enum):
    """From the smallest to the largest."""

    ADAPTER = 0  # even to itself
    SENDER = 1
    RECEIVER = 2
    UPLINK = 3
    DOWNLINK = 4
    WITHIN_LEAF = 5
    OUT_OF_LEAF = 6
    INTO_LEAF = 7
    BETWEEN = 8  # the uplink of one of two switches
    SPINE = 9
    RAIL = 10
    ADAPTERS = 11  # most of the rail's, even to themselves


OF_A_PORT = (Element.ADAPTER, Element.SENDER, Element.RECEIVER)
OF_A_LEAF = (Element.WITHIN_LEAF, Element.OUT_OF_LEAF, Element.INTO_LEAF)
OF_AN_UPLINK = (Element.UPLINK, Element.DOWNLINK)
OF_SWITCHES = (*OF_A_LEAF, *OF_AN_UPLINK, Element.BETWEEN, Element.SPINE)
_INBOUND = (Element.RECEIVER, Element.DOWNLINK, Element.INTO_LEAF)


class Part(NamedTuple):
    element: Element
    name: str = ""  # of a host or a switch
    other: str = ""


@dataclass(frozen=True)
class Suspect:
    lane: "Lane"
    part: Part
    ways: list[Way]


@dataclass(eq=False)
class Lane:
    """What was seen on one rail."""

    rail: int
    rails: int  # how many there are
    ports: Mapping[str, str]  # by host
    chains: Mapping[str, Chain]
    good: Collection[Way]
    bad: Collection[Way]

    def parts(self, way: Way) -> Iterator[Part]:
        yield from (Part(Element.SENDER, way[0]), Part(Element.RECEIVER, way[1]))
        yield from self._between(self.chains.get(way[0], ()), self.chains.get(way[1], ()))

    @staticmethod
    def _between(near: Chain, far: Chain) -> Iterator[Part]:
        yield Part(Element.RAIL)
        yield from (Part(Element.OUT_OF_LEAF, leaf) for leaf in near[:1])
        yield from (Part(Element.INTO_LEAF, leaf) for leaf in far[:1])
        if near and near == far:
            yield Part(Element.WITHIN_LEAF, near[0])
        elif near and far:
            up, down = [each for each in near if each not in far], [each for each in far if each not in near]
            yield from (Part(Element.UPLINK, switch) for switch in up)
            yield from (Part(Element.DOWNLINK, switch) for switch in down)
            if up and down:
                yield Part(Element.BETWEEN, up[-1], down[-1])
                yield Part(Element.SPINE, *near[len(up) :][:1])

    def branch(self, host: str, seen_from: str) -> str:
        """The highest switch above the host that isn't above the other too. Empty on the same leaf."""
        apart = [switch for switch in self.chains.get(host, ()) if switch not in self.chains.get(seen_from, ())]
        return apart[-1] if apart else ""

    @cached_property
    def cleared(self) -> set[Part]:
        ways = [(a, b) for a, b in self.good if a != b]
        routes = {(self.chains.get(a, ()), self.chains.get(b, ())) for a, b in ways}
        return {
            *(Part(Element.SENDER, host) for host in {a for a, _ in ways}),
            *(Part(Element.RECEIVER, host) for host in {b for _, b in ways}),
            *(part for route in routes for part in self._between(*route)),
        }

    @cached_property
    def beneath(self) -> Mapping[str, list[str]]:
        """By switch, its hosts."""
        hosts = defaultdict(list)
        for host, chain in self.chains.items():
            for switch in chain:
                hosts[switch].append(host)
        return hosts

    def is_sound_partner(self, part: Part, host: str) -> bool:
        """Whether it does its half of a flow through this part well with somebody else."""
        return Part(Element.SENDER if part.element in _INBOUND else Element.RECEIVER, host) in self.cleared

    def explain(self, sure: Collection[Way] | None) -> tuple[list[Suspect], list[Way]]:
        """And the bad flows that nothing explains. A part is named only on the word of flows that are `sure`; with
        None, every part that may yet be named is."""
        suspects = self._adapters(sure)
        left = {way for way in self.bad if way[0] != way[1]}.difference(*(suspect.ways for suspect in suspects))
        through: dict[Part, list[Way]] = defaultdict(list)
        for way in sorted(left):
            for part in self.parts(way):
                if part not in self.cleared:
                    through[part].append(way)
        named: set[tuple[bool, str]] = set()  # the second half of a fault needs no proof of its own

        def place(part: Part, flows: int) -> tuple[int, bool, int, int, str, str]:
            is_new = (part.element in OF_A_PORT, part.name) not in named
            return -flows, is_new, part.element.value, len(self.beneath.get(part.name, ())), part.name, part.other

        queue = sorted((place(part, len(ways)), part) for part, ways in through.items())
        while queue:
            earlier, part = heapq.heappop(queue)
            ways = [way for way in through[part] if way in left]
            if ways and len(ways) < -earlier[0]:
                heapq.heappush(queue, (place(part, len(ways)), part))
            elif witnesses := [way for way in ways if sure is None or way in sure]:
                owner = (part.element in OF_A_PORT, part.name)
                if (owner in named and not part.other) or self._is_shown(part, witnesses, sure is not None):
                    suspects.append(Suspect(self, part, ways))
                    named.add(owner)
                    left.difference_update(ways)
        return suspects, sorted(left)

    def _adapters(self, sure: Collection[Way] | None) -> list[Suspect]:
        """One that is bad to itself and fine with partners costs the job nothing."""
        own = [a for a, b in self.bad if a == b]
        ways: dict[str, list[Way]] = {
            host: [] for host in own if not self.cleared >= {Part(Element.SENDER, host), Part(Element.RECEIVER, host)}
        }
        for way in self.bad:
            if host := next((host for host in way if host in ways), None):
                ways[host].append(way)
        shown = [host for host in ways if sure is None or (host, host) in sure]
        if len(shown) > max(1, len(self.ports) // 2):
            return [Suspect(self, Part(Element.ADAPTERS), [way for its in ways.values() for way in its])]
        return [Suspect(self, Part(Element.ADAPTER, host), ways[host]) for host in shown]

    def _is_shown(self, part: Part, ways: list[Way], for_good: bool) -> bool:
        """Whether these flows have nothing smaller in common."""
        ends = [near_and_far(part, way) for way in ways]
        several_near, several_far = (len(set(side)) > 1 for side in zip(*ends, strict=True))
        if part.element in OF_A_PORT:
            return not for_good or sum(self.is_sound_partner(part, far) for _, far in ends) > 1
        if not (several_near and several_far and len(set(map(frozenset, ways))) > 1):
            return False
        branches = {self.branch(far, near) for near, far in ends}
        if part.element in OF_A_LEAF:
            return any(self.chains.get(a) == self.chains.get(b) for a, b in ways)
        if part.element in OF_AN_UPLINK:
            return len(branches) > 1
        if part.element is Element.SPINE:
            return len(branches.union(self.branch(near, far) for near, far in ends)) > 2
        return part.element is Element.BETWEEN or len({host for way in ways for host in way}) > 2


def near_and_far(part: Part, way: Way) -> Way:
    return (way[1], way[0]) if part.element in _INBOUND else way
