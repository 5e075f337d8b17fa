"""InfiniBand, RoCE, EFA and the MPI transports above them."""

from preflight.explain.signs import UNEXPLAINED, Sign, Weight

_COMPLETION = r"Got completion (?:from peer .{0,120}?)?with (?:error |status=)(?:IBV_WC_\w{1,30}\()?"
_PLUGIN_ABSENT = r"only EFA provider is supported|initialization failed|Unable to find a protocol|No eligible providers"

SIGNS = [
    Sign("rdma-memory", Weight.SPECIFIC,
        r"ibv_reg_(?:dmabuf_)?mr\w{0,8}(?:\(.{0,120}\))? failed",
        r"ibv_create_(?:qp|cq|srq)\w{0,4}(?:\(.{0,120}\))? failed",
        r"ibv_alloc_pd failed", r"ibv_\w{1,20}: Cannot allocate memory",
        r"Unable to register memory.{0,80}Cannot allocate", own_fault=True, unless="UCX "),
    Sign("rdma-memory", Weight.HINT,
        r"set max locked memory", r"RLIMIT_MEMLOCK is \d", r"UCX {1,3}ERROR.{0,60}ibv_(?:reg_mr|create_)",
        r"register as much memory as possible", r"memlock limit", r"error registering openib memory",
        own_fault=True, explains=UNEXPLAINED, unless="memlock limit may be"),
    Sign("rdma-connect", Weight.SPECIFIC,
        r"ibv_modify_qp(?:\(.{0,80}\))? failed", r"ibv_create_ah.{0,300}failed", r"ibv_query_gid failed",
        r"Failed to modify QP",
        r"device is incompatible with the local", r"incompatible devices:", r"ibv_set_ece failed",
        unless=r"NCCL INFO (?!.*WARN)"),
    Sign("acs", Weight.SPECIFIC, _COMPLETION + r"4\b", r"Local protection error", own_fault=True, likely=True),
    Sign("acs", Weight.HINT,
        r"IO_PAGE_FAULT", r"DMAR: \[DMA (?:Read|Write)", r"ACSCtl: {0,8}SrcValid\+",
        explains=(*UNEXPLAINED, "rdma-link")),
    Sign("rdma-link", Weight.NETWORK,
        _COMPLETION + r"(?!4\b)\d", r"Transport retry count(?:er)? exceeded", r"RETRY EXCEEDED ERROR",
        r"IBV_WC_RETRY_EXC_ERR", r"async fatal event", r"got completion with error:",
        r"communicator encountered a fatal"),
    Sign("rdma-link", Weight.NETWORK,
        r"Got (?:non-fatal )?async (?:error )?event.{0,60}(?:port error|catastrophic|fatal|violation|invalid request)",
        own_fault=True),
    Sign("rdma-fallback", Weight.HINT,
        r"Unable to open device", r"ibv_open_device failed", r"no userspace device-specific driver found",
        r"load driver 'lib(?:mlx|bnxt|irdma)", r"does not support the kernel ABI", explains=("none",)),
    Sign("rdma-fallback", Weight.SPECIFIC,
        r"Error: network (?:IB|IBext\w{0,4}) not found", r"Failed to initialize any NET plugin", likely=True),
    Sign("efa", Weight.SPECIFIC,
        r"WARN NET/OFI.{0,200}(?:fail|error|couldn't|could not|unable|RC: -)", r"NET/OFI Couldn't",
        r"NET/OFI Request.{0,40}completed with error", r"network (?:AWS )?(?:Libfabric|OFI) not found",
        r"efa_rdm_\w{1,8}_handle_error", r"Libfabric EFA provider has encountered", unless=_PLUGIN_ABSENT),
    # Images carry the plugin onto machines that have no EFA, where NCCL goes on without it.
    Sign("efa", Weight.HINT, rf"NET/OFI.{{0,40}}(?:{_PLUGIN_ABSENT})", explains=("none", "rdma-fallback")),
    Sign("efa", Weight.HINT, r"WARN NET/OFI", unless=_PLUGIN_ABSENT, explains=UNEXPLAINED),
    Sign("mpi-fork", Weight.HINT,
        r"system call to create a child", r"The process that invoked fork was", r"warn-fork",
        r"operation involving a call to the", explains=(*UNEXPLAINED, "killed", "efa")),
]  # fmt: skip
