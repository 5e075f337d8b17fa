"""Shared memory, limits, signals and libraries."""

from preflight.explain.signs import Sign, Weight
from preflight.explain.speaker import HOST

_MPI_RANK = rf"process rank (?P<ranks>\d{{1,7}}) with PID \d{{1,8}} on node (?P<host>{HOST}) exited on signal "
_GUESSES = r"potential root causes|Sending process|closing signal|forcefully exit|possible that|signal\.signal"


def _death_by(number: str, name: str) -> list[str]:
    """How launchers report that a signal ended a rank."""
    return [
        rf"exitcode {{0,3}}: -{number}\b", rf"return code = -{number}\b", rf"terminated with signal {name}",
        rf"Signal {number} \({name}\) received", rf"died with <Signals\.{name}", rf"{_MPI_RANK}{number}\b",
        rf"killed by signal: {number}\b", rf"Caught signal {number}\b", rf"terminated with code -{number}\b",
    ]  # fmt: skip


SIGNS = [
    Sign("shm", Weight.SPECIFIC,
        r"shared memory segment", r"failed to extend /dev/shm", r"posix_fallocate failed",
        r"insufficient shared memory",
        r"out of shared memory", r"unable to (?:write to file|open shared memory object|mmap.{0,40}) </torch_",
        r"shm_open failed", r"unable to allocate shared memory", r"/dev/shm.{0,80}No space left",
        r"No space left.{0,40}/dev/shm", own_fault=True, unless=r"Too many open files|NCCL INFO (?!.*WARN)|leaked"),
    Sign("shm", Weight.CRASH, *_death_by("7", "SIGBUS"), r"Bus error(?! ?: severity)",
        own_fault=True, likely=True, unless="PCIe"),
    Sign("open-files", Weight.SPECIFIC, r"Too many open files", r"received 0 items of ancdata", own_fault=True,
        explains=("shm",)),
    Sign("killed", Weight.SPECIFIC,
        r"oom[-_]kill event", r"oom-kill:", r"Out of memory: Kill", r"OOMKilled(?!.{0,3}false)",
        r"killed due to (?:the node running low|memory pressure)",
        r"DefaultCPUAllocator: (?:can't allocate|not enough)",
        rf"srun: error: (?P<host>{HOST}): tasks? [\d,-]{{1,40}}: Out Of Memory", r"Exceeded (?:job|step) memory limit",
        own_fault=True),
    Sign("killed", Weight.CRASH,
        *_death_by("9", "SIGKILL"), r"killed by signal: Killed", r"exit(?:ed with exit)? code:? 137\b",
        rf"srun: error: (?P<host>{HOST}): tasks? [\d,-]{{1,40}}: Killed", r"Killed(?<![a-z]\sKilled)(?:$| {4})",
        r"std::bad_alloc", r"OSError: \[Errno 12\]", r"MemoryError(?<![a-z]MemoryError)",
        own_fault=True, likely=True, unless=_GUESSES),
    Sign("killed", Weight.CRASH,
        r"DUE TO PREEMPTION", r"Received (?:1|Signals\.SIGHUP) death signal", r"got signal: 1\b"),
    # Launchers, time limits and users end the survivors of any failure or hang.
    Sign("killed", Weight.VAGUE, r"death signal, shutting down", r"got signal: \d", r"CANCELLED AT \d"),
    Sign("killed", Weight.VAGUE, *_death_by("(?:11|4|8)", "SIG(?:SEGV|ILL|FPE)"), r"Segmentation fault",
        own_fault=True, blame="unknown", unless=_GUESSES),
    Sign("version-mismatch", Weight.SPECIFIC,
        r"Mismatched NCCL version", r"NCCL version mismatch", r"undefined symbol: ",
        r"GLIBC(?:XX)?_[\d.]{3,8}' not found",
        r"compiled with different CUDA", r"does not match the version torch was compiled",
        r"mismatches the version that was used to compile", r"cuDNN version incompatibility",
        r"Version mismatch: The cluster", r"sizeof\(impl_\) == bytes\.size",
        unless=r"warn(?:ing)?s?[.: ](?!Mismatched)|NCCL INFO (?!.*WARN)|Plugin"
        r"|(?:failed to|could not|unable to) (?:load|import)"),
]  # fmt: skip
