"""A launch command that is itself wrong."""

from preflight.explain.patterns import Signature, Weight

SIGNATURES = [
    Signature("launcher", Weight.SPECIFIC,
        r"appears to have been direct launched using", r"OMPI was not built with SLURM's PMI", variant="pmi"),
    Signature("launcher", Weight.SPECIFIC,
        r"environment variable \w{1,20} expected, but not set", variant="no-ranks"),
    Signature("launcher", Weight.SPECIFIC, r"unrecognized arguments: --local[-_]rank", variant="local-rank"),
    Signature("launcher", Weight.SPECIFIC,
        r"not enough slots available", r"More processors requested than permitted",
        r"Requested node configuration is not available", r"in Lightning, but the number of (?:tasks|nodes)",
        variant="layout"),
    Signature("launcher", Weight.SPECIFIC,
        r"unable to find the specified executable", r"could not access\s{0,3}or execute an executable",
        r"execve\(\): .{1,200}No such file", r"can't open file '",
        r"(?:torchrun|deepspeed|accelerate|mpirun|python3?): command not found", variant="no-program"),
    Signature("launcher", Weight.SPECIFIC,
        r"preflight: the job was (?:stopped|not started)", r"exitcode {0,3}: 125\b", r"Exited with exit code 125\b",
        variant="refused"),
    Signature("launcher", Weight.CRASH,
        r"torchrun: error: ", r"srun: (?:unrecognized|invalid) option", r"has detected an attempt to run as root",
        r"Unable to (?:allocate resources|create step)", r"job failed to map"),
]  # fmt: skip
