"""Interfaces, names, connections, the rendezvous and SSH."""

from preflight.explain.signs import UNEXPLAINED, Sign, Weight
from preflight.explain.speaker import HOST

_NO_ANSWER = r"(?:Connection (?:refused|timed out)|No route to host|Network is unreachable)"
_NO_NAME = r"(?:Name or service not known|Temporary failure in name resolution|nodename nor servname|No address assoc)"
# Loopback, link-local, and the default bridges of Docker and libvirt.
_LOCAL_ONLY = r"(?:127\.0\.0\.1|::1|fe80:[\w:%.-]{1,70}|169\.254\.[\d.]{3,7}|172\.17\.0\.1|192\.168\.122\.1)"
_NOT_THE_JOBS_TRAFFIC = r"ssh|https?:|urllib|HTTPS?Connection|wandb|grpc|retrying|\bRAS\b"
LOCAL_INTERFACE = r"(?:lo|docker\w{1,10}|virbr\d|br-[0-9a-f]{12}|cni\d|flannel\.\d|veth\w{4,12}):"

SIGNS = [
    Sign("no-interface", Weight.SPECIFIC,
        r"no socket interface found", r"NET/Socket : no interface found", r"No IP interface found",
        r"No usable listening interface", r"Unable to find address for", r"Unknown interface name",
        r"Unable to find a set of common task-to-task", r"invalid value was given for btl_tcp_if", own_fault=True),
    Sign("wrong-interface", Weight.NETWORK,
        rf"connect to {_LOCAL_ONLY}<\d{{1,5}}> (?:failed|returned)",
        rf"connect\(\) to {_LOCAL_ONLY}(?::\d{{1,5}})? failed",
        r"connect \[(?:fe80:|169\.254\.|172\.17\.)", r"remote=\[(?:fe80:|169\.254\.|172\.17\.)",
        r"received unexpected process identifier", r"accepted a TCP connection from what appears",
        unless="retrying", explains=("unreachable",)),
    Sign("wrong-interface", Weight.SPECIFIC, r"ss_family == ss2\.ss_family", r"sa_family == .{0,30}family",
        likely=True),
    Sign("wrong-interface", Weight.HINT,
        rf"Bootstrap ?: Using (?:\[0\])?(?:{LOCAL_INTERFACE}|[\w.:-]{{1,24}}:(?:fe80:|169\.254\.))",
        rf"Using interface {LOCAL_INTERFACE}", rf"NET/Socket : Using.{{0,300}}\]{LOCAL_INTERFACE}",
        explains=("unreachable",)),
    Sign("wrong-interface", Weight.HINT, r"ncclSystemError.{0,200}Cannot assign requested address",
        r"Call to bind failed ?: Cannot assign", explains=("unknown",)),
    Sign("hostname", Weight.NETWORK,
        r"connect \[127\.[\d.]{5,11}\]", r"remote=\[127\.0\.1\.1\]", r"connect to \(?127\.0\.1\.1",
        r"Connection refused, remote=\[127\.", r"connectFullMesh failed.{0,300}remote=\[127\.",
        unless="retrying", explains=("unreachable", "rendezvous")),
    Sign("hostname", Weight.CRASH,
        rf"gaierror.{{0,20}}{_NO_NAME}", rf"Error: (?:\[Errno -\d\] |host not found: )?{_NO_NAME}",
        rf"getaddrinfo.{{0,80}}{_NO_NAME}", unless=_NOT_THE_JOBS_TRAFFIC, likely=True),
    Sign("hostname", Weight.SPECIFIC, rf"Could not resolve hostname (?P<host>{HOST})"),
    Sign("hostname", Weight.HINT,
        r"network addresses of .{1,200}cannot be retrieved", r"Unable to resolve hostname to a",
        explains=("rendezvous", "unreachable", "unknown")),
    Sign("unreachable", Weight.NETWORK,
        r"connect to \S{1,120}<\d{1,5}> (?:failed|returned)", r"connect to \S{1,120} failed : ",
        r"exceeded (?:retries|timeouts|error retry count)", r"Call to connect (?:failed|timeout)",
        r"connect\(\) to \S{1,80} failed", r"unable to complete a TCP connection", r"failed to TCP connect to a peer",
        rf"connect \[[^\]]{{1,60}}\]:\d{{1,5}}: {_NO_ANSWER}", r"Connect timeout \[", r"No route to host",
        r"Network is unreachable", r"connectFullMesh failed.{0,300}(?:refused|timed out|timeout)",
        unless=_NOT_THE_JOBS_TRAFFIC + r"|ibv_|NCCL INFO (?!.*WARN)|\[W.{0,60}socket\.cpp"),
    Sign("unreachable", Weight.HINT, rf"connect returned {_NO_ANSWER}", explains=(*UNEXPLAINED, "killed")),
    Sign("unreachable", Weight.HINT, r"client socket has failed to connect.{0,200}(?:No route|Network is unreach)",
        explains=("none", "unknown", "rendezvous")),
    # Gloo's default address is that of the host's name; older releases don't say which one they tried.
    Sign("hostname", Weight.VAGUE, r"connectFullMesh failed.{0,200}no error"),
    Sign("port-in-use", Weight.SPECIFIC, r"Address already in use", r"EADDRINUSE",
        unless=r"\bRAS\b|tensorboard|prometheus|NCCL INFO|trying|dashboard|\[W.{0,60}socket\.cpp"),
    # Only a warning where torchrun's agents race to host the rendezvous.
    Sign("port-in-use", Weight.HINT, r"server socket has failed to bind.{0,100}already in use",
        explains=("none", "unknown", "rendezvous")),
    Sign("port-in-use", Weight.VAGUE, r"server socket has failed to listen on any"),
    Sign("rendezvous", Weight.WAITING,
        r"client socket has timed out", r"waiting for clients\. \d", r"RendezvousTimeoutError",
        r"connect\(\) timed out",
        r"Timed out initializing process group", r"client socket has failed to connect to any network",
        r"has already checked in", r"mismatch in rank count from procs", r"Timed out waiting for all nodes",
        r"Horovod.{0,20}Timed out waiting for"),
    Sign("rendezvous", Weight.VAGUE,
        r"RendezvousConnectionError", r"Socket Timeout", r"wait timeout after \d{1,12}ms, keys",
        r"waitForInput: poll for socket", r"Error: Connection (?:refused|timed out)$",
        r"Error initializing torch\.distributed using", unless=r"keep-alive|failed to shutdown|import |raise |urllib"),
    Sign("rendezvous", Weight.HINT, r"Waiting in store based barrier", explains=("none", "killed")),
    Sign("ssh", Weight.SPECIFIC,
        r"Host key verification failed", rf"ssh: connect to host (?P<host>{HOST})",
        r"Permission denied \((?:public|pass|gss)",
        r"Command .{1,3}ssh.{0,300}non-zero exit status", r"ssh exited with exit code 255",
        r"kex_exchange_identification",
        r"ssh_exchange_identification", r"SSH was not successful", r"could not connect to some hosts via ssh",
        r"plm_rsh_agent.{0,40}could not be found", unless="git@"),
    Sign("ssh", Weight.VAGUE, r"unable to reliably start one or more daemons", r"Permission denied, please try again"),
]  # fmt: skip
