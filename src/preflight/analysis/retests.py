"""Which flows to measure again, alone, so that a few settle what is suspected. Flows that meet slow each other down."""

import itertools
import math
from collections.abc import Callable, Iterator

from preflight.analysis.pairing import Way
from preflight.analysis.rates import Flow, Rates
from preflight.analysis.suspects import OF_A_PORT, Element, Lane, Part, Suspect, near_and_far
from preflight.analysis.view import MEASUREMENTS_TO_ACCUSE

Usable = Callable[[Flow], bool]

_STRAYS = 16  # on each rail
_SLOWER_STILL = 0.75
_MOST_BATCHES = 48
_CANDIDATES = 64  # for a partner
_NODES_IN_A_RACK = 32  # where no topology says so


def next_batches(rates: Rates, usable: Usable) -> list[list[Flow]]:
    """The flows of a batch share no node and no leaf."""
    wanted = [flows[0] for flows in rates.short_of_the_line.values()]
    strays = []
    for lane in (lane for lane in rates.lanes if lane.bad):
        suspects, left = lane.explain(None)
        wanted += [Flow(lane.rail, *way) for each in suspects for way in _witnesses(rates, each, usable)]
        wanted += [flow for each in suspects for flow in _triangle(each) if flow not in rates.flows and usable(flow)]
        strays += [Flow(lane.rail, *way) for way in _strays(rates, lane, left)]
    open_ = [
        flow
        for flow in dict.fromkeys(wanted + strays)
        if flow not in rates.flows or rates.flows[flow].tries_alone < MEASUREMENTS_TO_ACCUSE
    ]
    return _apart(open_, rates.lanes) if open_ else []


def _strays(rates: Rates, lane: Lane, ways: list[Way]) -> list[Way]:
    """The slowest. Once many have proved to be merely crowded, only those that are slower still."""
    crowded = [rate.in_company for way in lane.good if (rate := rates.of(lane, way)).tries_alone and rate.in_company]
    bar = _SLOWER_STILL * min(crowded) if len(crowded) >= _STRAYS else math.inf
    worth = {way: rate for way in ways if (rate := rates.of(lane, way)).tries_alone or rate.best < bar}
    return sorted(worth, key=lambda way: (-worth[way].tries_alone, worth[way].best))[:_STRAYS]


def _witnesses(rates: Rates, suspect: Suspect, usable: Usable) -> list[Way]:
    lane, part = suspect.lane, suspect.part
    if part.element in (Element.ADAPTER, Element.ADAPTERS):
        return [(a, b) for a, b in suspect.ways if a == b]
    ends = {way: near_and_far(part, way) for way in suspect.ways}
    sound = {way for way, (_, far) in ends.items() if lane.is_sound_partner(part, far)}
    ways = sorted(ends, key=lambda way: (way not in sound, -rates.of(lane, way).tries_alone))
    if part.element in OF_A_PORT:
        partners = itertools.chain((way for way in ways if way in sound), _new(rates, lane, part, usable))
        return list(itertools.islice(partners, 2)) or ways[:1]
    # As unlike each other as can be, so that they have only the suspect in common.
    traits = {
        way: {
            ("near", near),
            ("far", far),
            ("to", lane.branch(far, near)),
            ("from", lane.branch(near, far)),
            frozenset(way),
        }
        for way, (near, far) in ends.items()
    }
    chosen: list[Way] = []
    seen: set[object] = set()
    for _ in range(3):
        inside = [way for way in ways if ("to", "") in traits[way] - seen]
        chosen.append(max(inside or ways, key=lambda way: len(traits[way] - seen)))
        seen |= traits[chosen[-1]]
    return chosen


def _triangle(suspect: Suspect) -> Iterator[Flow]:
    """Flows among three branches. Beside one large leaf, the small ones may not have met each other."""
    lane = suspect.lane
    if suspect.part.element in (Element.BETWEEN, Element.SPINE):
        branches = dict.fromkeys(lane.branch(*ends) for way in suspect.ways for ends in (way, way[::-1]))
        leaves = (chain[0] for chain in lane.chains.values() if branches.keys().isdisjoint(chain))
        for near, far in itertools.permutations([*branches, *itertools.islice(leaves, 1)][:3], 2):
            yield from (Flow(lane.rail, lane.beneath[near][end], lane.beneath[far][end]) for end in (0, -1))


def _new(rates: Rates, lane: Lane, part: Part, usable: Usable) -> Iterator[Way]:
    """With partners that have proved themselves, those on its own leaf first."""
    leaf = lane.chains.get(part.name, ("",))[0]
    for host in itertools.islice(itertools.chain(lane.beneath.get(leaf, ()), lane.ports), _CANDIDATES):
        flow = Flow(lane.rail, *near_and_far(part, (part.name, host)))
        if host != part.name and lane.is_sound_partner(part, host) and flow not in rates.flows and usable(flow):
            yield flow.source, flow.target


def _apart(flows: list[Flow], lanes: list[Lane]) -> list[list[Flow]]:
    leaves = {
        lane.rail: {host: lane.chains.get(host, at // _NODES_IN_A_RACK) for at, host in enumerate(lane.ports)}
        for lane in lanes
    }
    batches: list[list[Flow]] = [[] for _ in range(_MOST_BATCHES)]
    taken: list[set[object]] = [set() for _ in batches]
    for flow in flows:
        needs: set[object] = {flow.source, flow.target}
        if flow.source != flow.target:
            needs |= {(flow.rail, leaves[flow.rail][host]) for host in (flow.source, flow.target)}
        for batch, its in zip(batches, taken, strict=True):
            if its.isdisjoint(needs):
                batch.append(flow)
                its.update(needs)
                break
    return [batch for batch in batches if batch]
