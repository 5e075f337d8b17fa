"""What keeps the agent's start cheap: records that share one constructor, and handlers that come with a request."""

import dataclasses
import subprocess
import sys

import pytest

from preflight.agent.records import wire
from preflight.agent.records.live import FindRanks
from preflight.agent.records.rdma import Port


def test_a_record_is_made_as_any_dataclass_is():
    port = Port(1, "ACTIVE", link_layer="Ethernet")
    assert list(vars(port).items()) == [
        *(("number", 1), ("state", "ACTIVE"), ("physical_state", None), ("gigabits", None)),
        *(("link_layer", "Ethernet"), ("gids", [])),
    ]
    assert port.gids is not Port(2).gids
    assert dataclasses.replace(port, number=2) == Port(2, state="ACTIVE", link_layer="Ethernet") != port


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1,), {"number": 1}), ((1,), {"speed": 1}), (range(7), {})])
def test_a_record_refuses_what_does_not_fit(values, named):
    with pytest.raises(TypeError):
        Port(*values, **named)


LATE = """
import sys
from preflight.agent import main
from preflight.agent.records.wire import decode

late = ("burn", "live", "streams", "gpu_memory", "connection")
print([name for name in sys.modules if name.startswith("preflight.agent") and set(name.split(".")) & set(late)])
request = decode(sys.stdin.read())
handlers = main._Handlers({}, "", main.Relay("", None))
print(callable(handlers[type(request)]))
"""


def test_what_a_check_never_asks_for_is_imported_with_its_first_request():
    done = subprocess.run([sys.executable, "-c", LATE], input=wire.encode(FindRanks()), capture_output=True)
    assert done.stdout.split() == [b"[]", b"True"], done
