"""Lines that show a failure, but not its cause."""

from preflight.explain.patterns import Signature, Weight

# An exception that says one of these only passes on another rank's failure.
PEER_GONE = Signature("unknown", Weight.ECHO,
    r"Connection closed by", r"Connection reset by peer", r"Broken pipe", r"remote process exited", r"ncclRemoteError",
    r"Failed to recv, got 0 bytes", r"communicator was aborted", r"Horovod has been shut down", r"Socket closed",
    r"peer unexpectedly closed connection", r"successfully reached monitoredBarrier", r"has unexpectedly disconnected",
    r"JAX distributed service detected fatal",
)  # fmt: skip
TRACEBACK = Signature("unknown", Weight.ECHO, r"Traceback \(most recent")

SIGNATURES = [
    PEER_GONE,
    TRACEBACK,
    Signature("unknown", Weight.FAILURE,
        r"Worker proc VllmWorker-(?P<ranks>\d{1,7}) died", r"Rank (?P<ranks>\d{1,7}) scheduler is dead",  # SGLang
        r"stopped sending heartbeats\):(?: /job:jax_worker/replica:0/task:(?P<ranks>\d{1,7}))?",
        variant="vanished"),
    Signature("unknown", Weight.FAILURE,
        r"NCCL error", r"NCCL failure", r"ncclSystemError", r"ncclInternalError", r"ncclUnhandledCudaError",
        r"ncclInvalid(?:Usage|Argument)", r"unhandled (?:system|cuda) error", r"CUDA error: ", r"Cuda failure",
        r"HIP error: ", r"HIP failure", r"Unable to initialize any transports",
        r"DistBackendError", r"Error waiting on exit barrier", r"NVML_SUCCESS == r INTERNAL",
        r"Test (?:NCCL|CUDA) failure", r"nccl\w{1,30} failed: (?:unhandled|internal|invalid)",
        r"NCCL operation nccl.{0,200}failed",
        unless=r"remote process exited|ncclRemoteError|NCCL INFO (?!.*WARN)|error handling|cudawrap\.cc"),
    Signature("unknown", Weight.ECHO,
        r"ChildFailedError",
        r"exitcode {0,3}:? -?[1-9]", r"exits with return code", r"ActorDiedError", r"RayActorError",
        r"died unexpectedly", r"\.(?:h|cu):\d{1,4} WARN (?:Call to|Cuda|Net)",
        r"mpirun (?:was unable to|noticed that)",
        r"^(?:fatal )?error: ", r"\[error\] ", r"worker died or was killed", r"NVMLError_(?:NoPermission|NotSupported)",
        r"terminate called", r"core dumped", r"exited on signal", r"Exited with exit code",
        r"non-zero (?:exit )?status", r"MPI_ABORT was invoked", r"Fatal Python error",
        r"terminated with (?:signal|exit code|exception)", r"Error in `", r"double free or corruption", r"srun: error",
        r"Container failed", r"Out of bounds values ?: [1-9]", r"WARN Socket creation failed",
        r"WARN nvml\w{1,40}\(\) failed", r"KeyboardInterrupt", r"An error occurred in MPI_", r"MPI_INIT failed",
        r"BAD TERMINATION OF ONE", r"UCX {1,3}ERROR", r"Check failed: ", r"enforce fail at",
        r"ORTE (?:has lost|does not know how|was unable)", r"PRTE has lost", r"PMIX ERROR",
        r"slurmstepd: error", r"Killing subprocess", r"NVRM: Xid",
        r"Test failure \w{1,30}\.cu", r"exited with (?:exit |return )?(?:code|status):? -?[1-9]",
        r"failed with exit code", r"Aborted$", r"Fatal error in P?MPI", r"error while loading shared libraries",
        r"Error response from daemon", r"INTERNAL ASSERT FAILED", r"Primary job {1,2}terminated",
        r"Failed to check the .should dump", r"sendBytes failed", r"recvValue failed",
        r"JobState=(?:FAILED|BOOT_FAIL)", r"Received sigquit from a child", r"Unable to register worker with raylet",
        r"Process received signal", r"task function was not successful",
        r"RayTaskError\(",
        r"Open MPI failed to", r"Accept failed: ", r"ORTE_ERROR_LOG", r"internal error has occurred in",
        r"==== backtrace \(", r"raise \w{1,40}Error\(",
        # NCCL's way out of a failed call. Other files return errors in healthy jobs too.
        *(rf"INFO {file}\.c[cu]:\d{{1,5}}(?: \(\w{{1,60}}\))? -> [1-6]\b" for file in ("group", "transport"))),
    # Apart from its search for optional libraries and devices, NCCL warns only of failures.
    Signature("unknown", Weight.ECHO, r"NCCL WARN",
        unless=r"(?:to|not) (?:open|find|load)(?! NET with)|ibv_open|ibv_get|dlvsym|NET/OFI"
        r"|iommu=pt|NUMA auto balancing|Missing .HSA_|async|deprecated|ignor|No device|falling back"),
]  # fmt: skip
