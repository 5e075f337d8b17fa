"""Settings that NCCL ignores without a word, or can't start with."""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterator

from preflight.analysis.findings import JOB, Finding, fail, passed, warn
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import NOTHING
from preflight.judging.causes import reported
from preflight.judging.declare import node_check
from preflight.models import settings, variable_names

_LEVELS = "LOC|NVL|NVB|C2C|PIX|PXB|P2C|PXN|PHB|SYS|[0-9].*"
# What NCCL understands of each, and what to write instead.
_FORMS = {
    "NCCL_DEBUG": ("(?i:VERSION|WARN|INFO|ABORT|TRACE|NONE)", "WARN or INFO"),
    "NCCL_SOCKET_FAMILY": ("AF_INET6?", "AF_INET or AF_INET6"),
    "NCCL_SOCKET_IFNAME": ("(?s:..+)", "two or more characters"),
    "NCCL_NET_GDR_LEVEL": (_LEVELS, "LOC, PIX, PXB, PHB or SYS"),
    "NCCL_P2P_LEVEL": (_LEVELS, "LOC, NVL, PIX, PXB, PHB or SYS"),
}
_ONLY_ONE_COUNTS = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")


@remembered
def _machines_by_host_id(cluster: Cluster) -> Counter[str | None]:
    known = (node for node in cluster.nodes if node.facts.context)
    machines = {(node.env.get("NCCL_HOSTID"), node.context.identity) for node in known}
    return Counter(host_id for host_id, _ in machines)


@node_check("env.nccl", "Are any of NCCL's settings misspelt, removed or silently ignored?",
    blames=[JOB], needs=["nccl_files", "nccl"], disturbs=NOTHING)  # fmt: skip
def nccl(node: Node) -> Iterator[Finding]:
    """Looks at the job's variables, the node's, and nccl.conf, where `export` and spaces around = void a line. An
    unknown name is only a warning, because plugins read names of their own. With RCCL the file is rccl.conf,
    and no RCCL_ name is judged."""
    node.cluster.need_nccl()
    node.need(node.facts.nccl_files, "nccl_files")
    yield from _void_lines(node)
    names = [name for name in node.env if re.fullmatch(r"NCCL_\w+", name)]
    for name in names:
        yield from _ignored(node, name)
    network = node.env.get("NCCL_NET")
    if network == "":
        yield fail(JOB, f"{node.spelled('NCCL_NET')} matches no network", "unset NCCL_NET")
    elif network and network.lower() == "ib" and settings.integer(node.env.get("NCCL_IB_DISABLE"), 0):
        summary = f"{node.spelled('NCCL_NET')} allows only what {node.spelled('NCCL_IB_DISABLE')} turns off"
        yield fail(JOB, summary, "unset NCCL_IB_DISABLE, or NCCL_NET")
    if "NCCL_HOSTID" in node.env and _machines_by_host_id(node.cluster)[node.env["NCCL_HOSTID"]] > 1:
        yield fail(JOB, f"{node.spelled('NCCL_HOSTID')} makes NCCL take these for one machine", "unset NCCL_HOSTID")
    for wish in node.vendor.job_wishes(node.env, node.own_gpus, node.nccl_version):
        yield reported(wish, node.vendor, warn)
    library = node.vendor.library
    is_tuned = names or any(name.startswith(f"{library}_") for name in node.env)
    yield passed(f"{library}'s settings are sound" if is_tuned else f"{library} runs on its defaults")


def _void_lines(node: Node) -> Iterator[Finding]:
    for file in settings.files_read(node.facts.nccl_files, node.facts.env, node.nccl_version):
        for name, variable in settings.definitions(file, node.nccl_version):
            meant = re.search(rf"(NCCL|{node.vendor.library})_\w+", name)
            if meant and meant[0] != name and "#" not in name:
                summary = f"{variable.source} has no effect: {node.vendor.library} reads the name as {name!r}"
                yield warn(JOB, summary, f"write {meant[0]}={variable.value.strip()}, with no export, spaces or quotes")
            elif meant and re.search(r"^[\"']|\s#|\r$", variable.value) and node.settings.get(name) == variable:
                summary = f"{node.spelled(name)}: quotes, comments and CRLF line ends are part of the value there"
                yield warn(JOB, summary, "write the bare value, and save the file with Unix line ends")


def _ignored(node: Node, name: str) -> Iterator[Finding]:
    value = node.env[name]
    if name in variable_names.READ_BY_OTHERS or name.startswith(variable_names.PLUGIN_PREFIXES):
        return
    if name in node.vendor.own_settings or f"{name}={value.upper()}" in node.vendor.own_values:
        return
    if last := variable_names.REMOVED_AFTER.get(name):
        if node.nccl_version > last:
            successor = variable_names.REPLACED_BY.get(name)
            fix = f"use {successor}" if successor else f"unset {name}"
            yield warn(JOB, f"{node.spelled(name)} has had no effect since after NCCL {settings.dotted(last)}", fix)
    elif name not in variable_names.KNOWN:
        nearest = _nearest(name)
        fix = f"did you mean {nearest}?" if nearest else f"unset {name}, unless a plugin reads it"
        yield warn(JOB, f"{node.spelled(name)} is not a setting that {node.vendor.library} is known to read", fix)
    elif value and name in _FORMS and not re.fullmatch(_FORMS[name][0], value):
        yield warn(JOB, f"{node.spelled(name)} is ignored", f"use {_FORMS[name][1]}")
    elif value.lower() in ("true", "yes", "on") and not name.endswith(("_PLUGIN", "_FILE")):
        yield warn(JOB, f"{node.spelled(name)} is read as 0", f"export {name}=1")
    elif name in _ONLY_ONE_COUNTS and settings.integer(value, 0) not in (0, 1):
        yield warn(JOB, f"{node.spelled(name)} is ignored: only 1 counts", f"export {name}=1")


@functools.lru_cache(maxsize=256)
def _nearest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, variable_names.KNOWN, n=1, cutoff=0.8)), None)
