"""Who answers about a burn-in: the fork server, and the reader of the sensors."""

from __future__ import annotations

from ..ranks.relay import Relay
from ..records.burn import EndBurn, ReadBurn, ReadGauges, StartBurn
from ..serving import Handler
from .gauges import GaugeReader


def handlers(relay: Relay) -> dict[type, Handler]:
    return {StartBurn: relay.ask, ReadBurn: relay.ask, EndBurn: relay.ask, ReadGauges: GaugeReader().read}
