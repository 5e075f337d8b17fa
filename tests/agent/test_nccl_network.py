"""What the agent learns of NCCL's network from libraries, and what it asks of a queue pair."""

import ctypes
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from preflight.agent.queues import connection, verbs_structs
from preflight.agent.records.rdma import ConnectQueues, QueueAddress, QueueSpec
from tests.lab import hardware
from tests.lab.cluster import NodeSpec

pytestmark = pytest.mark.lab  # for its compiler

ASK = """
import json
from preflight.agent.probes import gpudirect, nccl, net_plugin
print(json.dumps([{}], default=vars))
"""
CUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), "3") ? 100 : 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = device == 7; return attribute != 116; }
"""


def build(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, "-xc", "-", *flags], input=source, text=True, check=True)


def ask(folder, calls, **env):
    env = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)} | env
    return json.loads(subprocess.check_output([sys.executable, "-c", ASK.format(calls)], env=env))


def test_cuda_is_asked_about_the_jobs_first_gpu_and_may_not_know_a_question(tmp_path):
    build(tmp_path / "libcuda.so.1", CUDA)  # it has no call that makes a context
    assert ask(tmp_path, "*gpudirect.ask_cuda()", CUDA_VISIBLE_DEVICES="3,4") == [{"rdma": True, "dma_buf": None}]


def test_cuda_is_asked_only_before_an_all_reduce(lab):
    cluster = lab(1, NodeSpec(nvml=hardware.gpus(1), sys=hardware.adapter("mlx5_0"), verbs="mlx5_0", torch={}))
    (cluster.folder / "n1/lib/torch.py").write_text("raise ImportError")  # which saves its time
    build(cluster.folder / "n1/lib/libcuda.so.1", CUDA.replace('"3"', '"0"'))

    def answer(*options):
        return cluster.check("n1", "--only", "rdma.gpudirect,smoke.transport", *options)["nodes"]["n1"]["facts"][
            "gpudirect"
        ]

    assert (answer("--passive"), answer()) == (None, {"rdma": True, "dma_buf": None})


def test_a_plugin_says_its_name_and_is_none_without_libfabric(tmp_path):
    calls = "*net_plugin.find(), *net_plugin.read_names()"
    build(tmp_path / "libfabric.so", "")
    table = 'struct { const char *name; void *init; } ncclNetPlugin_v9 = {"Libfabric"};'
    build(tmp_path / "libnccl-net-ofi.so", table, f"-L{tmp_path}", "-Wl,--no-as-needed", "-lfabric")
    assert ask(tmp_path, calls) == [False, []]
    assert ask(tmp_path, calls, NCCL_NET_PLUGIN="ofi") == [True, ["Libfabric"]]
    (tmp_path / "libfabric.so").unlink()
    assert ask(tmp_path, calls, NCCL_NET_PLUGIN="ofi") == [False, []]


@pytest.mark.parametrize(("release", "code"), [("2.21.5", 22105), ("2.30.7", 23007)])
def test_the_version_of_an_nccl_that_is_linked_into_torch(tmp_path, release, code):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    real = hardware.tool(f"nccl-{release}/nvidia/nccl/lib/libnccl.so.2")
    (tmp_path / "torch/lib/libtorch_cuda.so").symlink_to(real)
    (said,) = ask(tmp_path, "*nccl.ask_library()")
    assert (said["version"], said["result"]) == (code, None)


@pytest.mark.parametrize(
    ("flags", "peers_prefix", "is_global", "lid"),
    [
        (0, "fe80000000000000", 0, 9),
        (1, "fe80000000000000", 1, 9),
        (0, "fe80000000050000", 0, 9),  # the same subnet, behind another switch
        (0, "fe80000000050001", 1, 5),
    ],
)
def test_the_address_of_an_infiniband_peer(flags, peers_prefix, is_global, lid):
    pair, moves = verbs_structs.ibv_qp(), []

    def call(name, *arguments):
        if name == "ibv_query_port":
            arguments[2]._obj.link_layer, arguments[2]._obj.flags = 1, flags
        elif name == "ibv_query_gid":
            arguments[3].raw = bytes.fromhex("fe80").ljust(16, b"\0")
        elif name == "ibv_modify_qp":
            moves.append(arguments[1]._obj)
        return ctypes.addressof(pair)

    device = SimpleNamespace(library=SimpleNamespace(call=call), context=1, completions=1, domain=1)
    queue = connection.QueuePair(device, QueueSpec("mlx5_0", 1, 0), 0, 0, depth=2)
    queue.connect(QueueAddress(lid=9, gid=peers_prefix + "0" * 16, sequence=77), ConnectQueues([]))
    _, receive, send = moves
    assert (receive.ah_attr.is_global, receive.ah_attr.dlid) == (is_global, lid)
    assert (receive.rq_psn, send.sq_psn, queue.address.needs_route_header) == (77, queue.address.sequence, bool(flags))
