"""A small log for each kind of failure, and for each way of mistaking an echo for the cause."""

from types import SimpleNamespace
from typing import get_args

import pytest

from preflight.explain.causes import ADVICE, advice_for, rests_on
from preflight.explain.diagnose import explain_lines
from preflight.explain.model import Cause


def warn(text, host="gpu1", source="init.cc:100"):
    return f"{host}:71:90 [0] {source} NCCL WARN {text}\n"


def info(text, host="gpu1"):
    return f"{host}:71:90 [0] NCCL INFO {text}\n"


def report(rank, code, host="gpu2", section="Root Cause (first observed failure):"):
    return f"{section}\n  host      : {host}\n  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: 9)\n"


def mismatch(rank, rival):
    return f"Rank {rank} is running collective: A(Size=1), but Rank {rival} is running collective: A(Size=2)\n"


def at_the_barrier(*ranks, arrived):
    said = "Waiting in store based barrier to initialize process group for rank"
    return "".join(f"{said}: {rank}, key: a:1 (world_size=4, worker_count={arrived})\n" for rank in ranks)


def shapes(*sizes):
    rows = "".join(f"  - Process {rank}: [{size}]\n" for rank, size in enumerate(sizes))
    return f"Cannot apply desired operation due to shape mismatches.\n{rows}"


NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:9, unhandled system error\n"
PEER_GONE = warn("socketProgress: Connection closed by remote peer gpu2<5000>")
TIMED_OUT = "[rank0]: RuntimeError: [unbound_buffer.cc:81] Timed out waiting 9000ms for recv operation to complete\n"
NO_MASTER = "[E socket.cpp:9] [c10d] The client socket has timed out after 60s while trying to connect to (a, 1).\n"
NO_CONNECTION = warn("socketStartConnect: Connect to 10.1.0.2<5000> failed : No route to host")
DUPLICATE = warn("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000")
CANNOT_BIND = "[W socket.cpp:9] The server socket has failed to bind to [::]:1 (errno: 98 - Address already in use).\n"
NO_RDMA = info("NET/IB : No device found.") + info("Using network Socket")
STORE_WAIT = "torch.distributed.DistStoreError: wait timeout after 9ms, keys: /a\n"
LINK_LOCAL = "".join(info(f"Bootstrap: Using eth0:fe80::{n}%eth0<0>", f"gpu{n}") for n in (1, 2))
RETRYING = info("Call to connect returned Connection timed out, retrying")
NO_PEER_ACCESS = "Cuda failure 217 'peer access is not supported between these two devices'"
SIGKILLED = "failed (exitcode: -9) local_rank: 2 (pid: 9) of binary: python\n"
NO_MNNVL = "MNNVL (cliqueSize 4) is available but not working on this system. Check the IMEX {}."
STRAGGLER = "STRAGGLER DETECTION WARNING: Some GPUs performance dropped. Affected ranks: {Id(rank=5, node='gpu1')}\n"
NO_WAY_TO_MASTER = (
    "The client socket has failed to connect to any network address of (a, 1). "
    "The client socket has failed to connect to a:1 (errno: 113 - No route to host).\n"
)

CASES = [
    ("duplicate-gpu", NCCL_ERROR + DUPLICATE),
    ("duplicate-gpu", warn("Multiple Ranks are using the same GPU/Partition")),
    ("invalid-device", "RuntimeError: CUDA error: invalid device ordinal\nto enable device-side assertions."),
    ("gpu-isolation", warn("Cuda failure 101 'invalid device ordinal'", source="transport/p2p.cc:290")),
    ("mig", "CUDA_VISIBLE_DEVICES=MIG-0123abcd-0000\n" + DUPLICATE),
    ("gpu-busy", "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    ("driver", warn("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'")),
    ("fabric-manager", "Error 802: system not yet initialized\nRuntimeError: No CUDA GPUs are available"),
    ("fabric-manager", warn("Cuda failure 1 'invalid argument'", source="transport/nvls.cc:90 (nvlsBind)")),
    ("imex", warn(NO_MNNVL.format("channel configuration (/dev/nvidia-caps-imex-channels)"))),
    ("gpu-lost", TIMED_OUT + "NVRM: Xid (PCI:0000:3b:00): 79, pid=1"),
    ("gpu-ecc", PEER_GONE + "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
    ("nvlink", "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"),
    ("acs", warn("NET/IB: Got completion from peer 10.1.0.2<9> with status=IBV_WC_LOC_PROT_ERR(4) opcode=0")),
    ("no-interface", warn("Bootstrap : no socket interface found") + NCCL_ERROR),
    ("wrong-interface", info("Bootstrap : Using docker0:172.17.0.1<0>") + NO_CONNECTION),
    ("wrong-interface", "".join(info("Bootstrap: Using lo:127.0.0.1<0>", host) for host in ("gpu1", "gpu2"))),
    ("wrong-interface", warn("connect to 127.0.0.1<9> returned Connection refused, exceeded error retry count")),
    ("hostname", "[c10d] The IPv6 network addresses of (a, 1) cannot be retrieved (gai error: -2).\n" + NO_MASTER),
    ("unreachable", info("Bootstrap : Using eth0:10.1.0.1<0>") + NO_CONNECTION + NCCL_ERROR),
    ("port-in-use", "DistNetworkError: The server socket has failed to listen. code: -98, name: EADDRINUSE"),
    ("rendezvous", NO_MASTER),
    ("ssh", "gpu2: Permission denied (publickey).\nORTE was unable to reliably start one or more daemons."),
    ("rdma-memory", NCCL_ERROR + warn("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory")),
    ("rdma-connect", warn("Call to ibv_modify_qp failed with 101 Network is unreachable") + PEER_GONE),
    ("rdma-link", warn("NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129") + TIMED_OUT),
    ("rdma-fallback", info("NCCL_IB_HCA set to mlx5_9") + NO_RDMA),
    ("rdma-fallback", warn("Call to ibv_open_device failed") + NO_RDMA),
    ("rdma-fallback", info("Using network IB", "gpu2") + NO_RDMA + NCCL_ERROR),
    ("efa", warn("NET/OFI Request 0x1 completed with error. RC: 5")),
    ("mpi-fork", 'the "fork()" system call to create a child process\nSegmentation fault (core dumped)'),
    ("shm", warn("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)")),
    ("shm", "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error."),
    ("process-limit", "blas_thread_init: pthread_create failed for thread 9 of 64: Resource temporarily unavailable"),
    ("none", "blas_thread_init: pthread_create failed for thread 9 of 64: Operation not permitted"),
    ("storage", "OSError: [Errno 28] No space left on device"),
    ("shm", "OSError: [Errno 28] No space left on device: '/dev/shm/a'"),
    ("none", "WARNING: could not write the cache: No space left on device"),
    ("application", "BlockingIOError: [Errno 11] Resource temporarily unavailable"),
    ("straggler", STRAGGLER),
    ("application", STRAGGLER + "KeyError: 'x'"),
    ("rendezvous", NO_WAY_TO_MASTER),
    ("unreachable", NO_WAY_TO_MASTER + "Timed out after 9 seconds waiting for clients. 1/2 clients joined."),
    ("none", "neither nv_peer_mem, or nvidia_peermem detected. Skipping transport."),
    ("rdma-memory", "neither nv_peer_mem, or nvidia_peermem detected.\nUnable to initialize any transports."),
    ("rdma-memory", "Libfabric EFA provider has encountered an error\nLibfabric error: (-12) Cannot allocate memory"),
    ("open-files", warn("Call to socket failed : Too many open files") + NCCL_ERROR),
    ("killed", NCCL_ERROR + report(9, -9)),
    ("stopped", "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"),
    ("killed", "train.sh: line 3: 4711 Killed                  python train.py"),
    ("version-mismatch", "ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister"),
    ("version-mismatch", "NCCL version 2.18.1\nNCCL version 2.21.5\n" + warn("Message truncated : received 9 bytes")),
    ("desync", "RuntimeError: Detected mismatch between collectives on ranks."),
    ("stalled-rank", "  - [3] finished collective #7, but didn't join collective #8\n" + TIMED_OUT),
    ("gpu-oom", PEER_GONE + "[rank3]: torch.OutOfMemoryError: CUDA out of memory."),
    ("application", TIMED_OUT + "[rank2]: ValueError: the batch is empty"),
    ("timeout", TIMED_OUT + report(9, -9).replace("9 (local", "0 (local")),
    ("timeout", "ImportError: no flash_attn\n" + "step\n" * 6000 + TIMED_OUT),
    ("unknown", NCCL_ERROR + "ValueError: could not build the model"),
    ("unknown", NCCL_ERROR + "Received 15 death signal, shutting down workers"),
    ("unknown", report(0, -9, section="Failures:") + report(1, 1)),
    ("unknown", NO_RDMA + PEER_GONE),
    ("none", NO_RDMA + info("Bootstrap : Using lo:127.0.0.1<0>") + "step 9 val_error: 0.1"),
    ("none", "UserWarning: could not load it: ImportError: no module\n[c10d] hostname cannot be retrieved. err=-3"),
    ("none", ""),
    ("none", warn("Failed to open libibverbs.so[.1]")),
    ("unknown", warn("a message of some later release")),
    ("driver", "UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 304"),
    ("mig", "Tesla MIG-3g.40gb\nRuntimeError: CUDA error: invalid device ordinal"),
    ("wrong-interface", info("NET : Using interface lo:127.0.0.1<0>") + warn("Call to connect timeout : refused")),
    ("port-in-use", CANNOT_BIND),
    ("application", CANNOT_BIND + "KeyError: 'x'"),
    ("rendezvous", "GLOBAL_RANK: 0, MEMBER: 1/2\nJOB 7 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT"),
    ("killed", "The process that invoked fork was:\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.0"),
    ("stalled-rank", "retrieving ncclUniqueId from [0] via c10d, but store->get('0') got error: Socket Timeout"),
    ("invalid-device", "ValueError: The number of required GPUs exceeds the total number of available GPUs"),
    ("invalid-device", "    use(gpus[hvd.local_rank()])\nIndexError: list index out of range"),
    ("mig", "MIG 1g.10gb Device 0\npynvml.NVMLError_NoPermission: Insufficient Permissions"),
    ("gpu-ecc", "DRAM Uncorrectable      : 3\n" + NCCL_ERROR),
    ("application", "DRAM Uncorrectable      : 3\nKeyError: 'x'"),
    ("none", "DRAM Uncorrectable      : 0\nreading systemfile"),
    ("nvlink", "NVRM: Xid (PCI:0000:3b:00): 45, pid=1, caused by previous Xid 149"),
    ("unknown", "NVRM: Xid (PCI:0000:3b:00): 145, RLW Nonfatal"),
    ("fabric-manager", "Job for nvidia-fabricmanager.service failed"),
    ("driver", "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.4"),
    ("rdma-link", warn("NET/IB: Got CQE with error (devIndex=0)")),
    ("acs", warn("NET/IB: Got CQE with error") + warn("NET/IB: Got completion from peer a<9> with error 4, opcode 0")),
    ("rdma-fallback", warn("socketFinalizeAccept: wrong type 3 != 4")),
    ("rendezvous", '  File "a.py", line 9, in _create_c10d_store\nKeyboardInterrupt'),
    ("rendezvous", "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]\nGLOBAL_RANK: 0, MEMBER: 1/2"),
    ("none", "GLOBAL_RANK: 0, MEMBER: 1/2\nLOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]"),
    ("ssh", "bash: orted: command not found"),
    ("shm", "UCX  ERROR shmget(size=9) failed: No space left on device"),
    ("killed", "ray.exceptions.OutOfMemoryError: the task was ended"),
    ("version-mismatch", "ImportError: libcudart.so.11.0: cannot open shared object file"),
    ("desync", warn("Your program may be hanging, this may be caused by a collective mismatch around rank 1")),
    ("application", "E       ValueError: the batch is empty"),
    ("unknown", "*** An error occurred in MPI_Init_thread"),
    ("unknown", warn("Cuda failure 999 'unknown error'")),
    ("unknown", "Error: words that no rule knows"),
    ("wrong-interface", "RuntimeError: [pair.cc:9] address family mismatch"),
    ("hostname", "RuntimeError: [enforce fail at device.cc:9] rp != nullptr. Unable to find address for: gpu1"),
    ("no-interface", "RuntimeError: [enforce fail at device.cc:9] ifa != nullptr. Unable to find address for: eth9"),
    ("launcher", "mpirun was unable to find the specified executable file"),
    ("efa", "fi_domain(): a.c:9, ret=-12 (Cannot allocate memory)"),
    ("desync", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."),
    ("application", 'Traceback: File "a.py", line 9, in f raise ValueError(why) ValueError: the batch is empty'),
    ("application", "RuntimeError: Distributed package doesn't have NCCL built in"),
    ("application", warn("Cuda failure 3 'initialization error'", source="misc/cudawrap.cc:9") + "KeyError: 'x'"),
    ("mig", 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":9'),
    ("gpu-ecc", "XidCriticalError: Xid=48 on Device=GPU-1"),
    ("unreachable", warn("Connect to [10.1.0.2](http://10.1.0.2/)<5000> failed : No route to host")),
    ("unreachable", "ORTE does not know how to route a message to the specified daemon"),
    ("rendezvous", "The worker group startup timed out after 9 seconds"),
    ("timeout", "No available shared memory broadcast block found in 60 seconds."),
    ("ssh", "The authenticity of host 'gpu2' can't be established."),
    ("desync", warn("Mismatched collective detected")),
    ("no-interface", warn("Socket creation failed : Address family not supported by protocol")),
    ("rdma-memory", "UCX  WARN  failed to register region 0x1: Input/output error"),
    ("invalid-device", "MisconfigurationException: You requested gpu: [0, 1]"),
    ("gpu-oom", "ValueError: 9 GiB is needed, which is larger than the available KV cache memory"),
    ("shm", "*** SIGBUS received at time=1 on cpu 3 ***"),
    ("stalled-rank", "ncclUniqueId from [0] via c10d, but store->get('0') got error: Timeout waiting for key: a"),
    ("rendezvous", "DistStoreError: Timed out after 9 seconds waiting for workers. 1/4 workers joined."),
    ("hostname", "network addresses of (a, 1) cannot be retrieved (gai error: -2 - Name or service not known)"),
    ("no-interface", NCCL_ERROR + "connecting to address  with family 9 is neither AF_INET(2) nor AF_INET6(10)"),
    ("version-mismatch", "OSError: dlopen(a.so, 6): Symbol not found: _ncclSend"),
    ("open-files", "UCXError: User-defined limit was reached"),
    ("unknown", "RuntimeError: Rank 1 successfully reached monitoredBarrier\nConnection closed by peer"),
    ("unknown", warn('Missing "iommu=pt" from kernel command line') + NCCL_ERROR),
    ("acs", warn('Missing "iommu=pt" from kernel command line') + TIMED_OUT),
    ("unknown", "ray.exceptions.RayTaskError(NcclError): ray::Worker.step()"),
    ("unknown", "WARNING: Open MPI failed to handshake"),
    ("wrong-interface", "".join(info("NET : Using interface lo:127.0.0.1<0>", host) for host in ("gpu1", "gpu2"))),
    ("gpu-ecc", TIMED_OUT + "an uncorrectable double-bit error"),
    ("mig", "cannot read the MIG device: Insufficient Permissions"),
    ("unknown", info("transport/p2p.cc:9 -> 1") + info("transport.cc:9 -> 1")),
    ("none", info("misc/socket.cc:9 -> 3") + info("group.cc:9 -> 7")),
    ("unknown", "RuntimeError: Horovod has been shut down."),
    ("unknown", "An MPI communication peer process has unexpectedly disconnected."),
    ("none", warn("NET/IB : Unable to open device mlx5_9") + info("Using network IB")),
    ("none", warn('Missing "iommu=pt" from kernel command line')),
    ("rendezvous", STORE_WAIT),
    ("rendezvous", at_the_barrier(0, arrived=2)),
    ("none", at_the_barrier(0, 1, 2, arrived=3) + "Rank 0: Completed store-based barrier for key:a:1 with 4 nodes."),
    ("stalled-rank", "[rank1]: " + STORE_WAIT),
    ("wrong-interface", LINK_LOCAL),
    ("none", LINK_LOCAL + info("comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE")),
    ("wrong-interface", info("NET/Socket : Using [0]eth0:10.1.0.1<0> [1]docker0:172.17.0.1<0>") + RETRYING),
    ("unreachable", info("NET/Socket : Using [0]eth0:10.1.0.1<0>") + RETRYING),
    ("wrong-interface", "UCX  ERROR connect(fd=9, dest_addr=172.17.0.1:5000) failed: Connection refused"),
    ("port-in-use", "ConnectionError: Tried to launch on port `1`, but another process is utilizing it."),
    ("desync", "Communicator ranks have different AllReduce operation counts"),
    ("acs", "[gpu1:71:0:71] ib_mlx5_log.c:9  Local protection on mlx5_0:1/IB (synd 0x4)"),
    ("rdma-link", "[gpu1:71:0:71] ib_mlx5_log.c:9  Remote QP on mlx5_0:1/IB (synd 0x14)"),
    ("rdma-connect", "Error in mlx5dv_devx_obj_modify for INIT2RTR_QP with syndrome 1"),
    ("version-mismatch", "ORTE_ERROR_LOG: Data unpack would read past end of buffer"),
    ("ssh", "ssh: connect to host <hidden> port 22: Connection refused"),
    ("hostname", "network addresses of (a, 1) cannot be retrieved (gai error: 8 - nodename nor servname provided)"),
    ("gpu-isolation", "cuIpcOpenMemHandle: invalid argument"),
    ("efa", "libfabric:9:efa:mr:efa_mr_regattr():9<warn> Unable to register MR: Cannot allocate memory"),
    ("rendezvous", "DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: PjRT_Client_Connect"),
    ("stalled-rank", "DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: step9"),
    ("desync", "Missing ranks:\n0: [broadcast.weights]\n1: [allreduce.loss]"),
    ("stalled-rank", "Missing ranks:\n0: [allreduce.loss]\n1: [allreduce.loss]"),
    ("killed", "Sending process 8 closing signal SIGTERM " + SIGKILLED),
    ("unknown", "Sending process 8 closing signal SIGKILL\n" + report(1, 1)),
    ("version-mismatch", "the device library version does not match the host's"),
    ("wrong-interface", "ERROR: Task 1 declared addresses {}, but has connected from a different address"),
]


@pytest.mark.parametrize(("cause", "log"), CASES, ids=[cause for cause, _ in CASES])
def test_the_cause(cause, log):
    explanation = explain_lines(log.splitlines())
    assert explanation.cause == cause
    assert bool(explanation.evidence) == (cause != "none")


@pytest.mark.parametrize(
    ("advice", "log"),
    [
        ("shm/removed", "RuntimeError: could not unlink the shared memory file /torch_9_1_0 : No such file"),
        ("shm/removed", "FileNotFoundError: [Errno 2] No such file or directory: '/psm_f49f4149'"),
        ("none", "UserWarning: resource_tracker: [Errno 2] No such file or directory: '/psm_f49f4149'"),
        ("driver/host-buffers", warn(NO_PEER_ACCESS, source="transport/shm.cc:590")),
        ("gpu-isolation", warn(NO_PEER_ACCESS, source="transport/p2p.cc:290")),
    ],
)
def test_the_fix_where_a_cause_has_several(advice, log):
    assert explain_lines(log.splitlines()).fix == ADVICE[advice].fix


@pytest.mark.parametrize(
    ("check", "blame", "fix"),
    [
        ("channel configuration (/dev/nvidia-caps-imex-channels)", "job", "ComputeDomain"),
        ("configuration (nvidia-imex-ctl -N)", "unknown", "start nvidia-imex"),
    ],
)
def test_imex_is_not_taken_for_fabric_manager(check, blame, fix):
    explanation = explain_lines([warn(NO_MNNVL.format(check))])
    assert (explanation.cause, explanation.blame, fix in explanation.fix) == ("imex", blame, True)


def test_every_cause_has_a_case_and_advice():
    assert {cause for cause, _ in CASES} == {key.partition("/")[0] for key in ADVICE} == set(get_args(Cause))


@pytest.mark.parametrize(
    ("log", "ranks", "hosts"),
    [
        (DUPLICATE, [0, 1], []),
        (PEER_GONE + warn("Call to ibv_reg_mr failed", "gpu2"), [], ["gpu2"]),
        (NO_CONNECTION, [], []),
        ("Missing ranks:\n1: [tape/HorovodAllreduce_grad_0]", [1], []),
        ("Missing ranks:\n2: [allreduce.conv.weight]", [2], []),
        ("Stalled ops: a [ready ranks: 3, 0, 1]", [2], []),
        ("Stalled ranks:\n4: [horovod_allreduce.0]", [4], []),
        ("Stalled ops: a [ready ranks: 3]", [], []),
        (STRAGGLER, [5], []),
        ("(Worker_TP3 pid=7) ERROR 01-01 00:00:00 [executor.py:9] KeyError: 'x'", [3], []),
        ("(Worker_PP1_TP3 pid=7) ERROR 01-01 00:00:00 [executor.py:9] KeyError: 'x'", [], []),
        ("Worker proc VllmWorker-2 died unexpectedly, shutting down executor.", [2], []),
        ("The following tasks are unhealthy (stopped sending heartbeats):\n/job:jax_worker/replica:0/task:3", [3], []),
        ("['python', 'a.py', '--local_rank=7'] exits with return code = -9", [], []),
        ("srun: error: gpu2: tasks 4-5,7: Segmentation fault (core dumped)", [4, 5, 7], ["gpu2"]),
        ("(VllmWorker rank=2 pid=7) KeyError: 'x'", [2], []),
        ("[Rank 4] NCCL watchdog thread terminated with exception: CUDA error: device-side assert triggered", [4], []),
        (report(9, -9), [9], ["gpu2"]),
        (mismatch(0, 2) + mismatch(2, 0), [], []),
        (mismatch(0, 2) + mismatch(2, 0) + mismatch(1, 2), [2], []),
        (mismatch(0, 2) + mismatch(1, 2) + mismatch(3, 0), [], []),
        ("[rank: 3] Child process with PID 9 terminated with code -9.", [3], []),
        ("KeyError: 'x'\n" + report(9, 1), [9], ["gpu2"]),
        ("[1,5]<stderr>:KeyError: 'x'", [5], []),
        ("[5]<stderr>:KeyError: 'x'", [5], []),
        ("-- Process 3 terminated with the following error:\nKeyError: 'x'", [3], []),
        ("ProcessExitedException: process 2 terminated with signal SIGKILL", [2], []),
        (" 12: KeyError: 'x'", [12], []),
        ("1: KeyError: 'x'\n1: failed (exitcode: 1) local_rank: 3 (pid: 9)", [], []),
        ("gpu7: [rank58]: KeyError: 'x'", [58], ["gpu7"]),
        ("\x1b[36m(Worker pid=7, ip=10.1.0.3)\x1b[0m KeyError: 'x'", [], ["10.1.0.3"]),
        ("[pod/job-2/main] 2026-01-01T00:00:00.1Z KeyError: 'x'", [], ["job-2"]),
        (SIGKILLED, [2], []),
        ("process rank 1 with PID *** on node *** exited on signal 9 (Killed).", [1], []),
        (at_the_barrier(0, 1, 3, arrived=3), [2], []),
        (at_the_barrier(0, 1, arrived=3), [], []),
        ("Timed out in store based barrier on rank: 0, for key: a:1 (world_size=2, worker_count=1)", [1], []),
        (shapes(8, 8, 4), [2], []),
        (shapes(8, 4), [], []),
        ("Barrier timed out. Barrier_id: step9. Timed out task names:\n/job:jax_worker/replica:0/task:3", [3], []),
        ("Rank 1 successfully reached monitoredBarrier, but waited for send/recv from rank 0\n" + TIMED_OUT, [0], []),
        ("Parameter indices which did not receive grad for rank 3: 1 2", [3], []),
        (SIGKILLED + report(10, -9), [10], ["gpu2"]),
        ("torchrun --nnodes 2 train.py\n" + SIGKILLED, [], []),
        (
            PEER_GONE
            + warn("socket closed", "gpu2")
            + "-- Process 3 terminated with the following error:\nKeyError: 1",
            [],
            [],
        ),
        ("AssertionError: Rank 3: found NaN in the gradient", [3], []),
        ("GLOBAL_RANK: 0, MEMBER: 1/3\nGLOBAL_RANK: 2, MEMBER: 3/3", [1], []),
    ],
)
def test_culprits_are_named_and_witnesses_are_not(log, ranks, hosts):
    explanation = explain_lines(log.splitlines())
    assert (explanation.ranks, explanation.hosts) == (ranks, hosts)


def test_a_fix_tells_which_variant_an_explanation_rests_on():
    for key, advice in ADVICE.items():
        for fix in filter(None, (advice.fix, advice.gloo_fix, advice_for(key, "amd").fix)):
            assert [other for other in ADVICE if rests_on(SimpleNamespace(fix=fix), other)] == [key]
