"""The program's own faults, and the echoes of any failure."""

from preflight.explain.signs import Sign, Weight

_RANKS = r"(?P<ranks>\d[\d, ]{0,2000})"

SIGNS = [
    Sign("desync", Weight.SPECIFIC,
        r"Detected mismatch between collectives", r"collective mismatch error", r"op\.preamble\.length <= op\.nbytes",
        r"Received data size doesn't match expected", r"Mismatched (?:ALLREDUCE|ALLGATHER|BROADCAST|data types|op)",
        r"DDP expects same model across all ranks", r"appears not to match (?:sizes|strides) of the same param",
        r"Forward order differs across ranks", r"disagreement between rank0 and rank"),
    Sign("desync", Weight.NETWORK, r"message truncated"),
    Sign("stalled-rank", Weight.NETWORK,
        rf"missing ranks: {_RANKS}", rf"Rank {_RANKS} failed to pass monitoredBarrier",
        rf"Ranks {_RANKS} failed to pass monitoredBarrier",
        r"waiting for remainder of ranks", r"\b(?P<ranks>\d{1,7})!?: \[[^\]]{0,300}Horovod[AB]",
        rf"\[{_RANKS}\] finished collective #\d{{1,12}}, but didn't join"),  # TORCH_NCCL_DESYNC_DEBUG
    # The store answered, so the ranks had joined, but the one that hands out the id never came to the collective.
    Sign("stalled-rank", Weight.WAITING,
        rf"ncclUniqueId from \[{_RANKS}\].{{0,200}}got \w{{5,9}}: (?:Socket|wait) timeout"),
    Sign("application", Weight.SPECIFIC,
        r"device-side assert triggered", r"Assertion `.{1,200}` failed", r"illegal memory access",
        r"Expected to have finished reduction", r"Expected to mark a variable ready only once", own_fault=True),
    Sign("application", Weight.CRASH,
        r"CUDA error: (?:misaligned address|an illegal instruction|invalid configuration|CUBLAS_STATUS)",
        r"cuDNN error: CUDNN_STATUS", r"error: unrecognized arguments", r"error: the following arguments are required",
        r"can't open file '", own_fault=True, likely=True),
    Sign("timeout", Weight.WAITING,
        r"Watchdog caught collective", r"collective operation timeout", r"milliseconds before timing out",
        r"Timed out waiting \d{1,12}ms for (?:recv|send)", r"watchdog got stuck for", r"Heartbeat monitor timed out",
        r"Timeout at NCCL work", r"Application timeout caused pair closure", r"Operation timed out!",
        r"monitoredBarrier in \d", r"detected by watchdog at work", r"dump signal (?:due to a collective|from)"),
    Sign("unknown", Weight.FAILURE,
        r"NCCL error", r"NCCL failure", r"ncclSystemError", r"ncclInternalError", r"ncclUnhandledCudaError",
        r"ncclInvalid(?:Usage|Argument)", r"unhandled (?:system|cuda) error", r"CUDA error: ", r"Cuda failure",
        r"DistBackendError", r"Error waiting on exit barrier",
        unless=r"remote process exited|ncclRemoteError|NCCL INFO (?!.*WARN)|error handling"),
    Sign("unknown", Weight.ECHO,
        r"Connection closed by", r"Connection reset by peer", r"Broken pipe", r"remote process exited",
        r"ncclRemoteError", r"Failed to recv, got 0 bytes", r"communicator was aborted", r"ChildFailedError",
        r"exitcode {0,3}:? -?[1-9]", r"exits with return code", r"ActorDiedError", r"RayActorError",
        r"died unexpectedly",
        r"Traceback \(most recent", r"terminate called", r"core dumped", r"exited on signal", r"Exited with exit code",
        r"non-zero (?:exit )?status", r"MPI_ABORT was invoked", r"Horovod has been shut down", r"Fatal Python error",
        r"terminated with (?:signal|exit code|exception)", r"Error in `", r"double free or corruption",
        r"srun: error", r"Container failed", r"Out of bounds values ?: [1-9]", r"WARN Socket creation failed",
        r"WARN nvml\w{1,40}\(\) failed", r"KeyboardInterrupt",
        r"DUE TO NODE FAILURE", r"Process received signal"),
    # Apart from its search for optional libraries and devices, NCCL warns only of failures.
    Sign("unknown", Weight.ECHO, r"NCCL WARN",
        unless=r"(?:to|not) (?:open|find|load)|ibv_open|ibv_get|dlvsym|NET/OFI|async|deprecated|ignor|No device"),
]  # fmt: skip
