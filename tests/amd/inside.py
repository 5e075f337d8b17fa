"""Run where a tree stands for /sys and /dev, this prints what the probes and AMD's own libraries find there."""

import ctypes
import os
import pickle
import sys

from preflight.agent.probes import amd_sensors, amdgpu, gpu_bus, nccl, net_plugin
from preflight.hook.devices import in_reach

_BLOCKS = {"umc": 0x1, "gfx": 0x4, "xgmi_wafl": 0x80}
_JUNCTION, _MEMORY, _CURRENT, _CRITICAL = 1, 2, 0, 5


def probes():
    opened = []
    sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
    *_, bus = gpu_bus.read()
    *_, driver = amdgpu.read() if bus.vendor == "amd" else [None]
    samples = [amd_sensors.sample(gpu.bus_id) for gpu in driver.gpus] if driver else []
    return bus, driver, samples, list(opened)


def rccl():
    return next(nccl.read_files()), list(nccl.ask_library()), next(net_plugin.read_names())


def reach(env):
    return in_reach(env)


def hip(path, settings):
    """The bus id of each of HIP's devices, for each setting. It reads them once, so each has a process."""
    library = ctypes.CDLL(path)
    for env in settings:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.environ.update(env)
            count, text = ctypes.c_int(), ctypes.create_string_buffer(32)
            library.hipGetDeviceCount(ctypes.byref(count))
            for index in range(count.value):
                assert not library.hipDeviceGetPCIBusId(text, len(text), index)
                os.write(writer, text.value + b" ")
            os._exit(0)
        os.close(writer)
        with open(reader) as said:
            found = said.read().upper().split()
        yield found if os.waitpid(child, 0)[1] == 0 else "crashed"


def rocm_smi(path):
    library, count = ctypes.CDLL(path), ctypes.c_uint32()
    assert not library.rsmi_init(ctypes.c_uint64(0)) and not library.rsmi_num_monitor_devices(ctypes.byref(count))

    def ask(call, *before, size=1, after=()):
        answer = (ctypes.c_uint64 * size)()
        return None if getattr(library, f"rsmi_dev_{call}_get")(index, *before, answer, *after) else answer

    def number(call, *before, after=()):
        return (answer := ask(call, *before, after=after)) and answer[0]

    def text(call):
        return (answer := ask(call, size=8, after=[64])) and bytes(answer).rstrip(b"\0").decode()

    for index in range(count.value):  # noqa: B007
        room = ctypes.c_uint32(16)
        pages = ask("memory_reserved_pages", ctypes.byref(room), size=3 * 16)
        table = ask("gpu_metrics_info", size=1024)
        yield {
            "place": number("pci_id"),
            "id": number("unique_id"),
            "memory": (number("memory_total", 0), number("memory_usage", 0)),
            "errors": {
                name: list(ask("ecc_count", ctypes.c_uint64(bit), size=2) or ()) for name, bit in _BLOCKS.items()
            },
            "pages": [state & 0xFF for state in pages[2::3][: room.value]] if pages else None,
            "degrees": [
                number("temp_metric", part, kind) for part in (_JUNCTION, _MEMORY) for kind in (_CURRENT, _CRITICAL)
            ],
            "power": number("power", after=[ctypes.byref(ctypes.c_int())]),
            "replays": number("pci_replay_counter"),
            "partitioning": "/".join(filter(None, map(text, ("compute_partition", "memory_partition")))) or None,
            "metrics": table and bytes(table),
        }


if __name__ == "__main__":
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the libraries talk
    answers = []
    for name, *arguments in pickle.load(sys.stdin.buffer):
        answer = globals()[name](*arguments)
        answers.append(list(answer) if name in ("hip", "rocm_smi") else answer)
    pickle.dump(answers, out)
    out.flush()
