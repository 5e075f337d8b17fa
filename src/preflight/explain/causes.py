"""The one table of causes, for `explain` and the checks alike: whose fault each is, what happened, and what to do.

A key is a cause's id. Where one id covers faults with different blames or fixes, `id/variant` has each of the others.
"""

from dataclasses import dataclass, replace
from typing import cast

from preflight.agent.records.gpu import VendorName
from preflight.explain import causes_amd
from preflight.explain.model import Cause, CauseBlame, Explanation


@dataclass(frozen=True)
class Advice:
    blame: CauseBlame
    summary: str
    fix: str
    gloo_fix: str | None = None  # for a job that doesn't use NCCL


_RECORD_COLLECTIVES = "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_NCCL_DESYNC_DEBUG=1"
_NAME_GLOOS_INTERFACE = "set GLOO_SOCKET_IFNAME to an interface that all nodes share"
_OPEN_THE_PORTS = (
    "open the ephemeral TCP ports between the nodes; if the address in the log is on a network that they don't share"
)
_NAME_THE_INTERFACE = "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all nodes share"

ADVICE: dict[str, Advice] = {
    "duplicate-gpu": Advice("job", "two ranks use the same GPU",
        "start at most one rank per visible GPU, and call torch.cuda.set_device(LOCAL_RANK) before any collective"),
    "invalid-device": Advice("job", "a rank asked for a GPU that it cannot see",
        "match --nproc-per-node to the GPUs in CUDA_VISIBLE_DEVICES, and index them by local rank, not global rank"),
    "gpu-isolation": Advice("job", "ranks on one node cannot reach each other's GPUs",
        "let each rank see all of the job's GPUs on its node: one container per node, and --gpus-per-node in Slurm"),
    "gpu-isolation/rocm-ipc": Advice("job", "ROCm could not share GPU memory between ranks",
        "try the other value of HSA_ENABLE_IPC_MODE_LEGACY: images often set 1, and newer kernels need 0"),
    "mig": Advice("job", "the ranks run on MIG slices, which NCCL does not support",
        "ask for whole GPUs, or turn MIG off with nvidia-smi -mig 0"),
    "gpu-busy": Advice("job", "another process holds the GPU",
        "wait for it, end it, or choose other GPUs with CUDA_VISIBLE_DEVICES; nvidia-smi lists who is there"),
    "driver": Advice("node", "the NVIDIA driver is not loaded, or does not answer",
        "install or load the NVIDIA driver (modprobe nvidia); the kernel log says why it failed"),
    "driver/upgraded": Advice("node", "the NVIDIA driver's library and kernel module differ in version",
        "reboot the node: the driver was upgraded, and the old module is still loaded"),
    "driver/hidden": Advice("job", "the job cannot see the NVIDIA driver",
        "give the job its GPUs: docker run --gpus all, srun --gpus-per-node, or an nvidia.com/gpu limit"),
    "driver/render-group": Advice("job", "the job's user may not open /dev/kfd",
        "add the user to the group that owns it, usually render; a container needs its number in --group-add"),
    "driver/too-old": Advice("job", "the job was built for a newer CUDA than the driver supports",
        "install a torch built for the CUDA version that nvidia-smi shows, or have the driver upgraded"),
    "driver/other-libcuda": Advice("job", "the job loads a libcuda that doesn't fit the driver",
        "take CUDA's compat and stubs folders off LD_LIBRARY_PATH; if nvidia-smi fails too, reboot the node"),
    "driver/no-kernel": Advice("job", "the job was not built for this GPU's architecture",
        "install a build of torch that supports this GPU's architecture"),
    "driver/host-buffers": Advice("job", "the driver could not share NCCL's buffer in host memory between two GPUs",
        "export NCCL_CUMEM_HOST_ENABLE=0, so that NCCL uses /dev/shm for them, or have the driver upgraded"),
    "driver/revoked": Advice("job", "the container has lost its GPUs, as it does when systemd reloads",
        "restart the container, and pass it the GPUs through CDI or --device so that it keeps them; "
        "if nvidia-smi fails outside it too, reboot the node"),
    "driver/no-reason": Advice("unknown", "CUDA did not start, and gave no reason",
        "run nvidia-smi where the job runs: if it works, check CUDA_VISIBLE_DEVICES and that /dev/nvidia-uvm is there"),
    "fabric-manager": Advice("node", "the NVSwitch fabric is not ready",
        "restart nvidia-fabricmanager, whose version must be the driver's; if that fails, reboot the node"),
    "imex": Advice("job", "the job has no IMEX channel, which NVLink between nodes needs",
        "give it a channel in /dev/nvidia-caps-imex-channels (Kubernetes: claim a ComputeDomain; Slurm: "
        "SwitchType=switch/nvidia_imex), or set NCCL_MNNVL_ENABLE=0 to do without"),
    "imex/domain": Advice("unknown", "IMEX does not share GPU memory between these nodes",
        "run nvidia-imex-ctl -N, and start nvidia-imex with the same list of nodes wherever it isn't ready; "
        "or set NCCL_MNNVL_ENABLE=0 to do without"),
    "fabric-manager/not-reset": Advice("node", "NVLink SHARP failed, as after Fabric Manager alone was restarted",
        "stop nvidia-fabricmanager, reset the GPUs and start it again, or reboot the node; on an older driver, "
        "also try the newest NCCL"),
    "gpu-lost": Advice("node", "a GPU stopped answering",
        "drain and reboot the node; if that doesn't bring the GPU back, reseat or replace it"),
    "gpu-ecc": Advice("node", "a GPU had an uncorrectable memory error",
        "drain the node and reset the GPU; replace it if nvidia-smi -q -d ROW_REMAPPER shows a failure"),
    "nvlink": Advice("node", "an NVLink failed", "drain the node, read nvidia-smi nvlink -e, and reset its GPUs"),
    "acs": Advice("node", "the adapter was denied access to GPU memory, usually by PCIe ACS or the IOMMU",
        "turn ACS off in the BIOS, or for each PCIe switch port: setpci -s BRIDGE ECAP_ACS+0x6.w=0000"),
    "no-interface": Advice("job", "no network interface matches the job's settings",
        f"{_NAME_THE_INTERFACE}; ip -brief address lists them",
        f"{_NAME_GLOOS_INTERFACE}; ip -brief address lists them"),
    "wrong-interface": Advice("job", "the job uses an interface that other nodes cannot reach",
        f"{_NAME_THE_INTERFACE}; for Open MPI, --mca btl_tcp_if_include", _NAME_GLOOS_INTERFACE),
    "wrong-interface/ray": Advice("job", "vLLM and Ray seem to know a node by different addresses",
        "on each node, set VLLM_HOST_IP to the address that ray start gets as --node-ip-address; "
        "if they agree already, check that ray status counts enough GPUs"),
    "hostname": Advice("job", "a host name does not resolve, or resolves to loopback",
        "make each node's name resolve to its real address (/etc/hosts), or set MASTER_ADDR to an address "
        "and GLOO_SOCKET_IFNAME to the shared interface"),
    "unreachable": Advice("link", "a rank could not connect to a peer",
        f"{_OPEN_THE_PORTS}, {_NAME_THE_INTERFACE}", f"{_OPEN_THE_PORTS}, {_NAME_GLOOS_INTERFACE}"),
    "port-in-use": Advice("job", "the master's port is taken",
        "end the job that still holds it (ss -ltnp), or choose another --master-port"),
    "rendezvous": Advice("job", "some ranks never joined the job",
        "start every node with the same master address, port and world size, and its own node rank; "
        "check that the master's port is reachable, and read the missing ranks' logs"),
    "rendezvous/no-master": Advice("job", "nothing answered at the master's address",
        "give every node the address of the node with rank 0 (MASTER_ADDR or --rdzv-endpoint); "
        "if it is that already, check that rank 0 started and that no firewall blocks its port"),
    "ssh": Advice("job", "the launcher could not log in to a node",
        "make ssh HOST true work without a prompt from the launching node to every host"),
    "rdma-memory": Advice("job", "RDMA memory could not be registered",
        "set ulimit -l unlimited for the job (Docker: --ulimit memlock=-1; systemd and slurmd: LimitMEMLOCK=infinity); "
        "if it is already, check nvidia-peermem"),
    "rdma-memory/peermem": Advice("job", "GPU memory can't be registered for RDMA without nvidia_peermem",
        "have it loaded on every node (modprobe nvidia_peermem); a job on one node can do without, with "
        "NVSHMEM_REMOTE_TRANSPORT=none"),
    "rdma-connect": Advice("job", "an RDMA connection could not be set up",
        "name adapters of one fabric in NCCL_IB_HCA; on RoCE, check NCCL_IB_GID_INDEX against show_gids"),
    "rdma-link": Advice("link", "RDMA traffic was lost, or a port went down",
        "run ib_write_bw between the two ends; check port state, cables and MTU, and on RoCE the GID and flow control"),
    "rdma-fallback": Advice("job", "NCCL could not use RDMA; over TCP the job is slow",
        "give the job /dev/infiniband and rdma-core, and check NCCL_IB_HCA against ibv_devinfo"),
    "efa": Advice("job", "the libfabric (EFA) plugin failed",
        "check fi_info -p efa, that the security group allows all traffic to and from itself, and that "
        "aws-ofi-nccl matches NCCL and libfabric"),
    "mpi-fork": Advice("job", "the program forks under an MPI transport that cannot survive it",
        "add --mca btl ^openib to mpirun, or start data loaders with spawn"),
    "shm": Advice("job", "shared memory ran out or could not be opened",
        "enlarge /dev/shm (Docker: --shm-size=1g or --ipc=host; Kubernetes: an emptyDir with medium: Memory)"),
    "shm/removed": Advice("job", "a file in /dev/shm was deleted while the job used it",
        "systemd does that when the user's last login on the node ends: run loginctl enable-linger there, or set "
        "RemoveIPC=no in logind.conf; else look for an epilog or another job that clears /dev/shm"),
    "process-limit": Advice("job", "the job could not start another thread or process",
        "raise ulimit -u, or the container's limit on processes; OMP_NUM_THREADS=1 and fewer data loaders need fewer"),
    "open-files": Advice("job", "a process ran out of file descriptors",
        "raise the job's limit with ulimit -n 65536"),
    "storage": Advice("job", "a file could not be written, as when a disk or quota is full",
        "check df -h, df -i and your quota where the job writes; free some space, or write somewhere else"),
    "storage/read-only": Advice("job", "the job wrote to a read-only file system",
        "write somewhere else, or mount it writable; if it used to be writable, dmesg on the node says what failed"),
    "storage/stale": Advice("job", "a file on NFS was replaced or deleted while the job used it",
        "let only one rank write each file; if every file there is stale, have the file system mounted again"),
    "storage/shared-cache": Advice("job", "ranks raced on a cache of compiled kernels that is on NFS",
        "point TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR at a disk of each node's own"),
    "storage/failing": Advice("unknown", "a file system failed or did not answer",
        "read dmesg on the node, and try the same file from another node to tell the client from the server"),
    "storage/frozen-here": Advice("node", "a file system does not answer on one node",
        "drain the node, read its dmesg, and mount the file system again or reboot"),
    "storage/frozen": Advice("unknown", "a file system does not answer",
        "check its server, and the network between that and the nodes"),
    "killed": Advice("job", "a process was killed, most often for lack of host memory",
        "look for the OOM killer in the node's dmesg; if it is there, use less memory or ask for more"),
    "killed/memory": Advice("job", "the host's memory, or the job's share of it, ran out",
        "ask for more memory, or use less: fewer data loaders, and no whole data set or model in each rank"),
    "killed/hangup": Advice("job", "the job's terminal was closed", "launch it under tmux or a scheduler"),
    "killed/terminated": Advice("job", "something outside the job told it to end",
        "ask the scheduler why: preflight explain --job for Slurm, or kubectl describe pod"),
    "killed/crash": Advice("unknown", "a process crashed", "rerun with PYTHONFAULTHANDLER=1 to see where"),
    "version-mismatch": Advice("job", "libraries of different versions are mixed",
        "use one image or environment on every node, with no other libnccl on LD_LIBRARY_PATH"),
    "launcher": Advice("job", "the launcher refused the command", "correct the option or request that it names"),
    "launcher/pmi": Advice("job", "srun started an Open MPI program without the PMI that it needs",
        "launch with srun --mpi=pmix (srun --mpi=list shows what there is), or with mpirun inside the allocation"),
    "launcher/no-ranks": Advice("job", "the program was started without its rank or its master's address",
        "start it with torchrun, or export RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process"),
    "launcher/local-rank": Advice("job", "the launcher passes --local-rank, which the program doesn't take",
        "launch with torchrun, and read LOCAL_RANK from the environment"),
    "launcher/layout": Advice("job", "the launch asks for other nodes or tasks than the job has",
        "make the launcher's numbers of nodes and processes agree with the allocation or the host file"),
    "launcher/no-program": Advice("job", "the launcher could not find the program",
        "give its full path, and check that it and its environment are on every node"),
    "launcher/refused": Advice("job", "the job exited 125, as when preflight or a container tool refuses to start it",
        "read the reason that was printed before that"),
    "stopped": Advice("job", "the job ran into its time limit",
        "ask for more time, or resume from a checkpoint; if the log stops long before the limit, the job hung"),
    "stopped/cancelled": Advice("unknown", "the job was cancelled",
        "submit it again; the scheduler's record says who cancelled it (sacct -X -o state%30 -j JOB)"),
    "stopped/preempted": Advice("unknown", "the job was preempted",
        "resume it from a checkpoint, with sbatch --requeue or in a queue that isn't preempted"),
    "stopped/node-failure": Advice("unknown", "Slurm ended the job because a node stopped answering",
        "submit it again; sinfo -R says which node is down, and why"),
    "desync": Advice("application", "the ranks disagree on a collective",
        "make every rank call the same collectives in the same order with the same shapes: look for branches on rank "
        "or data, and uneven batch counts; preflight inspect names the call while the job hangs, and afterwards "
        "preflight explain does from its flight-recorder dumps"),
    "stalled-rank": Advice("application", "a rank never reached the collective that the others wait in",
        "see what it does meanwhile (preflight inspect): often a checkpoint, evaluation or data loading on one rank; "
        "if that is meant, raise the process group's timeout"),
    "gpu-oom": Advice("application", "a GPU ran out of memory",
        "use a smaller batch, activation checkpointing or sharding, and check that no other process holds the GPU"),
    "stalled-rank/seen": Advice("application", "a rank is held up in the program, and the others wait for it",
        "find what it waits for at that line; if the pause is meant, look again later"),
    "stalled-rank/stopped": Advice("unknown", "a rank is stopped",
        "let it go on with kill -CONT, scontrol resume or by leaving the debugger"),
    "stalled-rank/gone": Advice("unknown", "a rank has gone, and the others still wait for it",
        "read its log and its node's dmesg, and end the job; srun --kill-on-bad-exit does that by itself"),
    "stalled-rank/device": Advice("unknown", "a rank's GPU does not finish its work",
        "look for an Xid in its node's dmesg, and run preflight check there once the job has ended"),
    "straggler": Advice("application", "a rank is slower than the others, which wait for it",
        "compare its work and its data loading with theirs; if those are alike, run preflight check on its node"),
    "application": Advice("application", "the program raised an error", "fix it where its traceback points"),
    "application/kernel": Advice("application", "a GPU kernel failed",
        "rerun with CUDA_LAUNCH_BLOCKING=1 (ROCm: AMD_SERIALIZE_KERNEL=3) to get the true line"),
    "application/module": Advice("application", "a Python module is missing",
        "install it in the job's environment, and use that environment on every node"),
    "application/exit": Advice("application", "a rank exited early without raising an error",
        "read what that rank printed last, and look for the place where the program exits"),
    "timeout": Advice("unknown", "a collective timed out, and no rank stands out",
        f"pass the logs of all ranks, or rerun with NCCL_DEBUG=INFO {_RECORD_COLLECTIVES}",
        "pass the logs of all ranks, or call dist.monitored_barrier() before it, which names the late rank"),
    "timeout/in-step": Advice("unknown", "the ranks agree on a collective, and it doesn't finish",
        "suspect the network or a GPU: run preflight check on these nodes once the job has ended"),
    "timeout/few-dumps": Advice("unknown", "too many ranks' dumps are missing",
        "collect the dumps of every node in one folder, and pass that"),
    "timeout/all-idle": Advice("unknown", "no rank is at work, and none waits for another",
        "find what they all wait for at that line, such as a data server or a lock file"),
    "unknown/look-again": Advice("unknown", "it is too early to tell", "look again in a minute"),
    "unknown/more-hosts": Advice("unknown", "the ranks wait for one that was not seen",
        "name all of the job's hosts, or give --job"),
    "unknown": Advice("unknown", "the job failed, but these logs do not show why",
        "pass the logs of all ranks, or rerun with NCCL_DEBUG=INFO PYTHONFAULTHANDLER=1",
        "pass the logs of all ranks, or rerun with PYTHONFAULTHANDLER=1"),
    "unknown/vanished": Advice("unknown", "a rank went away, and these logs do not show why",
        "pass that rank's own log and its node's dmesg, or rerun with PYTHONFAULTHANDLER=1"),
    "unknown/unread": Advice("unknown", "not all of the logs could be read, and the rest show no failure",
        "pass each of them whole and as text, or leave out the files that aren't logs"),
    "none": Advice("unknown", "these logs show no failure",
        "if the job hangs or is slow, see where each rank is with preflight inspect"),
}  # fmt: skip
_IN_OWN_WORDS: dict[VendorName | None, dict[str, tuple[str | None, str]]] = {"amd": causes_amd.WORDS}


def advice_for(key: str, vendor: VendorName | None) -> Advice:
    advice = ADVICE[key]
    summary, fix = _IN_OWN_WORDS.get(vendor, {}).get(key, (None, advice.fix))
    return replace(advice, summary=summary or advice.summary, fix=fix)


def rests_on(explanation: Explanation, *keys: str) -> bool:
    """An explanation keeps no variant, but its fix tells: each key has its own, in whichever words it was given."""
    vendors = (None, *_IN_OWN_WORDS)
    return any(
        explanation.fix in (ADVICE[key].gloo_fix, advice_for(key, vendor).fix) for key in keys for vendor in vendors
    )


def cause_of(key: str) -> Cause:
    return cast(Cause, key.partition("/")[0])
