"""Can we get onto the node at all?"""

from collections import defaultdict
from collections.abc import Iterator

from preflight.analysis.cuts import silent_switches
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Unknown, fail, passed, warn
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import NOTHING, Failure
from preflight.judging.declare import node_check

_NAME_A_PYTHON = "name the job's interpreter with --python, or load it with --setup"
_FAULTS = {
    "name": (JOB, "unknown host", "correct the name, or add it to DNS, /etc/hosts or your ssh configuration"),
    "refused": (NODE, "connection refused", "see that the node is up and runs sshd, or give its port as HOST:PORT"),
    "timeout": (NODE, "no answer", "check the node's power, network and console"),
    "key": (JOB, "login refused", "run ssh-copy-id, or name a key with --identity"),
    "host-key-unknown": (JOB, "unknown host key", "log in once with ssh, or add --host-keys accept-new"),
    "host-key-changed": (JOB, "changed host key", "if the node was reinstalled, forget its key with ssh-keygen -R"),
    "jump": (JOB, "no way through the jump host", "check that plain ssh gets through it"),
    "absent": (JOB, "never arrived", "check that it was scheduled and runs preflight too; --peer-timeout waits longer"),
    "login": (JOB, "cannot log in", "run the same login by hand to see why"),
    "setup": (JOB, "--setup failed", "correct the --setup command; it runs in a login shell"),
    "no-python": (JOB, "no Python to run", _NAME_A_PYTHON),
    "old-python": (JOB, "Python is older than 3.8", _NAME_A_PYTHON),
    "start": (JOB, "the agent did not start", "check --python and --setup, and that the home or /tmp is writable"),
    "garbage": (JOB, "the agent's answers make no sense", "check that nothing in the login shell keeps printing"),
    "died": (NODE, "the agent died", "look for a reboot or the out-of-memory killer in the node's kernel log"),
    "killed": (JOB, "the agent was killed for want of memory", "give the job or its container more memory"),
    "frozen": (NODE, "the node froze", "check the node's console, then reboot it"),
}
_ANSWERS = ("key", "host-key-unknown", "host-key-changed", "setup", "no-python", "old-python", "garbage", "killed")
_EVERY_PORT = 0


@remembered
def _ways_that_all_fail(cluster: Cluster) -> set[int | None]:
    """Ports, or all together, by which several other machines were tried and none still answers."""
    answered = defaultdict(list)
    for node in (node for node in cluster.all_nodes.values() if not node.facts.is_coordinator):
        for way in (_EVERY_PORT, node.facts.port):
            answered[way].append(node.facts.failure.kind in _ANSWERS if node.facts.failure else node.facts.reached)
    return {way for way, answers in answered.items() if len(answers) > 1 and not any(answers)}


def _told(node: Node, failure: Failure) -> Finding:
    """A node that fails where its peers do too is not shown to be at fault."""
    if failure.kind == "starting":
        raise Unknown(failure.detail)
    if node.job.seating:  # the rank is alive, so the trouble is ours
        raise Unknown(f"the agent was lost inside the job: {failure.detail}")
    blame, what, fix = _FAULTS[failure.kind]
    others = (other for other in node.cluster.all_nodes.values() if other is not node and other.facts.started)
    unheard = failure.others_silent and any(not other.facts.is_coordinator for other in others)
    alike = unheard or not _ways_that_all_fail(node.cluster).isdisjoint((_EVERY_PORT, node.facts.port))
    if blame is NODE and alike and not node.facts.is_coordinator:
        what = "contact was lost with the other nodes too" if node.facts.reached else f"{what}, as for the other nodes"
        fix = "check this machine's network and VPN, any port given with the hosts, and that they are still yours"
        return fail(JOB, f"{what}: {failure.detail}", fix)
    return fail(blame, f"{what}: {failure.detail}", failure.fix or fix)


@node_check("node.reachable", "Can we log in?",
    blames=[NODE, LINK, JOB], needs=["context"], disturbs=NOTHING, foresees=["ssh"], always=True)  # fmt: skip
def reachable(node: Node) -> Iterator[Finding]:
    """A refused connection or no answer is the node's fault, unless all of several nodes fail so, or all under one
    switch of the topology. A name, a key, a host key or a jump host is the user's to correct, and takes no node out
    of service."""
    facts = node.facts
    if facts.reached:
        way = "OpenSSH's own client" if facts.by_openssh else facts.transport
        yield passed("this machine" if facts.transport == "local" else f"reached by {way}")
    elif switch := silent_switches(node.cluster).get(node.name):
        summary = f"no node under the switch {switch} answers, while others do"
        yield fail(LINK, summary, f"check the power and the uplinks of {switch}, and of its rack", switches=[switch])
    elif facts.failure:
        yield _told(node, facts.failure)
    else:
        raise Unknown(node.cluster.missing("the login"))


@node_check("node.agent", "Does the agent start, and stay alive?",
    blames=[NODE, JOB], needs=["context"], after=[reachable], disturbs=NOTHING, headline=1, always=True)  # fmt: skip
def agent(node: Node) -> Iterator[Finding]:
    """The agent needs Python 3.8 or newer and nothing else. It sends a heartbeat every second, so a slow node is
    waited for and a frozen one is not."""
    facts = node.facts
    if facts.failure:
        yield _told(node, facts.failure)
        return
    context = node.context
    if node.twin and facts.transport != "peer":  # there, starting twice on one machine is the user's own doing
        yield warn(JOB, f"is the same machine as {node.twin.name}", "give each machine once")
    where = " in a container" * context.container + " in a Slurm job" * bool(context.slurm_job)
    yield passed(f"Python {context.python_version} as {context.user}{where}")
