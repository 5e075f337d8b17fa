"""A cluster of namespaces with a real sshd on each node.

A head namespace holds the bridges and runs the coordinator, so nothing has a route out. Its first process lives only
while our pipe to it is open, and takes every node with it, even if the tests are killed.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.facts import hold_to_declarations
from tests.lab import hardware

PREFLIGHT = str(Path(sys.executable).with_name("preflight"))
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
ORDINARY_USER = "trainer"
_KEEPER = "node-keeper"  # holds the namespaces of a node without sshd
_OF_THE_LAB = ("sshd", _KEEPER, "unshare -u --pid")


@dataclass
class NodeSpec:
    # In index order. eth* are wired to a bridge each; any other leads nowhere.
    interfaces: tuple = ("eth0",)
    env: dict = field(default_factory=dict)
    nvml: dict | None = None
    sys: dict = field(default_factory=dict)  # files under /sys/class and /sys/bus
    verbs: str | None = None  # the adapters that the stand-in libibverbs lists
    torch: dict | None = None  # see standins/sitecustomize.py
    kmsg: str = ""  # the kernel log
    memlock: int | None = None
    own_name: str | None = None  # what the node's name resolves to on the node
    shell: str = "/bin/bash"
    shm: str = "2g"
    mtu: int = 1500
    before_sshd: str = ""


def missing():
    """Why no lab can be built here, if none can."""
    if os.geteuid() != 0:
        return "the lab needs root"
    absent = [tool for tool in ("sshd", "ssh", "ip", "nft", "nsenter", "gcc") if not shutil.which(tool, path=PATH)]
    return f"the lab needs {', '.join(absent)}; `make test` installs them" if absent else None


def address(node, interface="eth0"):
    number = int(node[1:])
    fixed = {"docker0": "172.17.0.1/16", "flannel.1": f"10.244.{number}.0/32", "ib0": f"10.2.0.{number}/24"}
    return fixed.get(interface) or f"10.{100 + int(re.sub(r'[^0-9]', '', interface) or 99)}.0.{number}/24"


def ip(node, interface="eth0"):
    return address(node, interface).partition("/")[0]


class Result:
    def __init__(self, process, report):
        self.code, self.out, self.err, self.report = process.returncode, process.stdout, process.stderr, report

    def __getitem__(self, key):
        assert self.report, f"no report: {self.code}\n{self.err}"
        return self.report[key]

    def __repr__(self):
        return f"exit {self.code}\n{self.out}{self.err}"

    def findings(self, check=None, status=None):
        found = self.report["findings"]
        return [each for each in found if check in (None, each["check"]) and status in (None, each["status"])]

    def one(self, check, status):
        found = self.findings(check, status)
        assert len(found) == 1, self
        return found[0]

    @property
    def failures(self):
        return [(each["check"], each["blame"], each["hosts"]) for each in self.findings(status="fail")]


class Lab:
    def __init__(self, count, every=None, sshd=True, own_pids=False, **specs):
        """Nodes n1 to n`count`. Each is as `every` says, unless it has a keyword of its own.

        With `own_pids` a node sees only its own processes, and the head still sees all.
        """
        self._sshd, self._own_pids = sshd, own_pids
        self.environments = {}  # by node: the variables that give it its stand-ins
        self.specs = {f"n{i}": specs.get(f"n{i}") or every or NodeSpec() for i in range(1, count + 1)}
        self.folder = Path(tempfile.mkdtemp(prefix="preflight-lab-"))
        self.folder.chmod(0o755)
        self.ssh_config = self.folder / "ssh_config"
        self._reports = 0
        self._write_files()
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._head = subprocess.Popen(
            [*unshare, "bash", "-c", "echo up; read -r _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._head.stdout.readline()
        (self._pid,) = Path(f"/proc/{self._head.pid}/task/{self._head.pid}/children").read_text().split()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._head.communicate(timeout=60)
        shutil.rmtree(self.folder)

    def home(self, node):
        return self.folder / node / "home"

    def command(self, *words, env=None):
        """A command line that runs `words` in the head namespace, with a clean environment."""
        variables = {"PATH": f"{Path(sys.executable).parent}:{PATH}", "HOME": self.folder / "head", "LANG": "C.UTF-8"}
        assignments = [f"{name}={value}" for name, value in (variables | (env or {})).items()]
        enter = ["nsenter", "-t", self._pid, "--net", "--mount", "--uts", "--pid"]
        return [*enter, "env", "-i", "-C", str(self.folder), *assignments, *map(str, words)]

    def run(self, *words, env=None, timeout=240, stdin=""):
        return subprocess.run(
            self.command(*words, env=env), input=stdin, capture_output=True, text=True, timeout=timeout
        )

    def inside(self, node):
        """Words to put before a command, so that it has the node's network, mounts and name."""
        pid = (self.folder / node / "pid").read_text().strip()
        return ["nsenter", "-t", pid, "--net", "--mount", "--uts", *["--pid"] * self._own_pids, f"--wdns={self.folder}"]

    def run_on(self, node, *words, env=None, **options):
        return self.run(*self.inside(node), *words, env=self.environments[node] | (env or {}), **options)

    def sh(self, script, on=None):
        done = self.run(*(["ip", "netns", "exec", on] if on else []), "bash", "-e", stdin=script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def check(self, *arguments, env=None, program=PREFLIGHT, command="check"):
        self._reports += 1
        path = self.folder / f"report-{self._reports}.json"
        done = self.run(program, command, "--output", path, *arguments, env=env)
        report = json.loads(path.read_text()) if path.exists() else None
        hold_to_declarations(report["findings"] if report else [])
        return Result(done, report)

    def firewall(self, node, rule):
        chain = "add table inet lab; add chain inet lab in { type filter hook input priority 0; }"
        self.sh(f"nft {shlex.quote(f'{chain}; add rule inet lab in {rule}')}", on=node)

    def cut(self, a, b):
        self.firewall(a, f"ip saddr {ip(b)} drop")

    def close_ephemeral_ports(self, node):
        self.firewall(node, "iifname != lo tcp dport != 22 tcp flags & (syn|ack) == syn drop")

    def processes(self):
        """The command lines of all that runs on nodes, besides their sshd."""
        script = "for n in $(ls /run/netns); do ip netns pids $n; done | xargs -r ps -o args= -p || true"
        lines = self.sh(script).splitlines()
        return [line for line in lines if not line.startswith(_OF_THE_LAB) and "<defunct>" not in line]

    def wait_until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.processes()
            time.sleep(0.1)

    def _write_files(self):
        folder = self.folder
        for key in ("user_key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "head/.ssh").mkdir(parents=True)
        (folder / "known_hosts").write_text(f"n*,10.* {(folder / 'host_key.pub').read_text()}")
        self.ssh_config.write_text(f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n")
        (folder / "head/.ssh/config").write_text(f"Include {self.ssh_config}\n")
        (folder / "head/passwd").write_text(_passwd(folder / "head", "/bin/bash"))
        names = "127.0.0.1 localhost\n10.100.0.254 head\n" + "".join(f"{ip(node)} {node}\n" for node in self.specs)
        (folder / "hosts").write_text(names)
        for node, spec in self.specs.items():
            own = folder / node
            (own / "home/.ssh").mkdir(parents=True)
            (own / "home/.ssh/config").write_text(f"Include {self.ssh_config}\n")
            (own / "passwd").write_text(_passwd(own / "home", spec.shell))
            (own / "hosts").write_text(names.replace(f"{ip(node)} {node}\n", f"{spec.own_name or ip(node)} {node}\n"))
            for name, text in spec.sys.items():
                (own / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
                (own / "sys" / name).write_text(text + "\n")
            (own / "kmsg").write_text(spec.kmsg)
            (own / "sshd_config").write_text(self._sshd_config(node, spec))
            (own / "start").write_text(self._node_script(node, spec))

    def _sshd_config(self, node, spec):
        own = self.folder / node
        env = {"LD_LIBRARY_PATH": own / "lib"}
        (own / "lib").mkdir()
        if spec.nvml is not None:
            shutil.copy(hardware.library("nvml.c", "libnvidia-ml.so.1"), own / "lib")
            env["STANDIN_NVML"] = self.set_nvml(node, spec.nvml)
        if spec.verbs is not None:
            shutil.copy(hardware.library("verbs.c", "libibverbs.so.1"), own / "lib")
            env |= {"STANDIN_VERBS": spec.verbs, "STANDIN_VERBS_LOG": own / "verbs.log"}
        if spec.torch is not None:
            shutil.copy(hardware.STANDINS / "sitecustomize.py", own / "lib")
            env |= {"PYTHONPATH": own / "lib", "STANDIN_TORCH": json.dumps(spec.torch)}
        self.environments[node] = env | spec.env
        variables = " ".join(json.dumps(f"{name}={value}") for name, value in self.environments[node].items())
        pid = "inner-pid" if self._own_pids else "pid"
        return (
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/user_key.pub\nPidFile {own}/{pid}\n"
            f"StrictModes no\nUsePAM no\nPasswordAuthentication no\nSetEnv {variables}\n"
        )

    def set_nvml(self, node, answers):
        path = self.folder / node / "nvml"
        path.write_text("".join(f"{key}={value}\n" for key, value in answers.items()))
        return path

    def _node_script(self, node, spec):
        own = self.folder / node
        limit = f"prlimit --memlock={spec.memlock}" if spec.memlock is not None else ""
        sshd = f"exec {limit} /usr/sbin/sshd -f {own}/sshd_config -E {own}/sshd.log"
        keeper = f"(exec -a {_KEEPER} sleep infinity) </dev/null >/dev/null 2>&1 & echo $! >{own}/pid"
        if self._own_pids:  # this shell is the node's first process, and reaps its orphans
            sshd = f"""read -r outer _ </proc/self/stat
                mount -t proc proc /proc
                ({sshd})
                until [ -s {own}/inner-pid ]; do sleep 0.01; done
                echo $outer >{own}/pid
                exec -a {_KEEPER} bash -c 'while :; do read -r <> <(:); done'"""
        return f"""
            hostname {node}
            mount --bind {own}/hosts /etc/hosts
            mount --bind {own}/passwd /etc/passwd
            mount -t tmpfs -o size={spec.shm} shm /dev/shm
            mkdir -p {own}/sys/class/net {own}/sys/bus
            for link in /sys/class/net/*; do ln -s "$(realpath $link)" {own}/sys/class/net/; done
            mount --bind {own}/sys/class /sys/class
            mount --bind {own}/sys/bus /sys/bus
            mount --bind {own}/kmsg /dev/kmsg
            awk '/^Cpus_allowed_list/ {{print $2}}' /proc/self/status >{own}/cpus  # all are the job's, in any CI
            mount --bind {own}/cpus /sys/devices/system/cpu/online
            {spec.before_sshd}
            {sshd if self._sshd else keeper}
        """

    def _start(self):
        wired = {name for spec in self.specs.values() for name in spec.interfaces if name.startswith("eth")}
        links = ["link set lo up"]
        for name in wired | {"eth0"}:
            links += [f"link add br-{name} type bridge", f"link set br-{name} up"]
        links.append("address add 10.100.0.254/24 dev br-eth0")
        starts = []
        for node, spec in self.specs.items():
            links.append(f"netns add {node}")
            inside = ["link set lo up"]
            for number, name in enumerate(spec.interfaces):
                port = f"{node}-{name}"
                links.append(f"link add {port} mtu {spec.mtu} type veth peer {name} index {number + 2} netns {node}")
                links.append(f"link set {port} {f'master br-{name}' if name in wired else ''} up")
                inside += [
                    f"link set {name} addrgenmode none mtu {spec.mtu} up",
                    f"address add {address(node, name)} dev {name}",
                ]
            batch = shlex.quote("\n".join(inside))
            starts.append(f"echo {batch} | ip -n {node} -batch -")
            apart, aside = ("--pid --fork", ">/dev/null 2>&1 &") if self._own_pids else ("", "")
            starts.append(f"ip netns exec {node} unshare -u {apart} bash -e {self.folder / node}/start {aside}")
        self.sh(f"""
            hostname head
            mount -t tmpfs run /run
            mkdir /run/sshd
            mount --bind {self.folder}/hosts /etc/hosts
            mount --bind {self.folder}/head/passwd /etc/passwd
            [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
            echo {shlex.quote(chr(10).join(links))} | ip -batch -
            {chr(10).join(starts)}
        """)
        self.wait_until(lambda: all((self.folder / node / "pid").exists() for node in self.specs), seconds=30)
        # The kernel sets IFF_RUNNING up to a second after a link comes up, unless someone asks for the link by name.
        self.sh(
            "\n".join(f"ip -n {node} link show {name}" for node, spec in self.specs.items() for name in spec.interfaces)
        )


def _passwd(home, shell):
    return (
        f"root:*:0:0::{home}:{shell}\nsshd:*:101:65534::/run/sshd:/usr/sbin/nologin\n"
        f"{ORDINARY_USER}:*:4242:4242::{home}:{shell}\nnobody:*:65534:65534::/:/usr/sbin/nologin\n"
    )
