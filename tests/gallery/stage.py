"""Three lab nodes that can become any machine, and a process in the lab's head that checks them.

Each login builds the machine anew in namespaces that end with it. The coordinator stays loaded from check to check.
"""

import os
import pickle
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import traceback
from pathlib import Path

from msgspec import structs

import preflight
from tests.gallery import tree
from tests.lab import hardware
from tests.lab.cluster import PATH, PREFLIGHT, Lab, NodeSpec, address

NODES = ["n1", "n2", "n3"]
_CHECKOUT = Path(__file__).parents[2]
_PYTHON = "/usr/bin/python3"  # which has no torch
_RATES = "net.bandwidth,rdma.bandwidth,net.switch"
_WIRES = 10
_USER = 4242
_DEVICES = {"null": 3, "zero": 5, "random": 8, "urandom": 9}
_LIBRARIES = {
    "libnvidia-ml.so.1": "nvml.c",
    "libibverbs.so.1": "cabled_verbs.c",
    "libcuda.so.1": "cuda.c",
    "kernel.so": "kernel.c",
}


class Stage:
    """The tests' end."""

    def __enter__(self):
        self._lab = Lab(len(NODES), NodeSpec(tuple(f"eth{n}" for n in range(_WIRES)), mtu=9000), sshd=False)
        self.folder = self._lab.folder  # which every machine sees
        command = self._lab.command(sys.executable, "-m", __name__, env={"PYTHONPATH": _CHECKOUT})
        self._crew = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *_):
        self._lab.close()
        self._crew.communicate(timeout=60)

    def check(self, machines, **options):
        """The report on these machines, by node."""
        return self._ask("check", machines, options)

    def command(self, machine, *arguments):
        """The status and output of the preflight command, run on the machine."""
        return self._ask("command", machine, arguments)

    def gpu_facts(self, machine, node):
        return self._ask("gpu_facts", machine, node)

    def _ask(self, *request):
        pickle.dump(request, self._crew.stdin)
        self._crew.stdin.flush()
        answer, error = pickle.load(self._crew.stdout)
        assert not error, error
        return answer


class _Crew:
    def __init__(self):
        self._lab = Path.cwd()
        self._roots = Path("/run/gallery")
        self._wiring = {}
        self._roots.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64g,mode=755", "gallery", self._roots], check=True)
        for user in (0, _USER):
            (home := self._lab / f"home-{user}").mkdir()
            os.chown(home, user, user)
        for node in NODES:
            self._ip(node, [f"link property add dev eth{n} altname wire{n}" for n in range(_WIRES)])
        proxy = f"ProxyCommand {self._roots}/%h.enter /usr/sbin/sshd -i -f /standins/sshd_config\n"
        (self._lab / "head/.ssh/config").write_text(f"{proxy}Include {self._lab}/ssh_config\n")

    def check(self, machines, options):
        self._build(machines)
        job = next(iter(machines.values())).job
        way = {"transport": "ssh"} if job.within == "pod" else {"via": f"{self._roots}/{{host}}.enter"}
        # Rates between namespaces measure only this machine's load.
        options = {"smoke": "off", "skip": _RATES, "env": job.env} | options
        return preflight.check(list(machines), python=_PYTHON, **options, **way)

    def command(self, machine, arguments):
        self._build({"n1": machine})
        words = [self._roots / "n1.enter", PREFLIGHT, *arguments, "--python", _PYTHON]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240)
        return done.returncode, done.stdout + done.stderr

    def gpu_facts(self, machine, node):
        self._build({node: structs.replace(machine, adapters={})})
        path = f"PYTHONPATH={_CHECKOUT / 'src'}:{sysconfig.get_path('purelib')}"
        words = [self._roots / f"{node}.enter", path, sys.executable, "-S", Path(__file__).with_name("gpu_probes.py")]
        return pickle.loads(subprocess.check_output(words, stdin=subprocess.DEVNULL, timeout=240))

    def _ip(self, node, commands):
        subprocess.run(
            ["ip", "-n", node, "-batch", "-"], input="\n".join(commands).encode(), check=True, stdout=subprocess.DEVNULL
        )

    def _wire(self, node, machine):
        if self._wiring.get(node) == (machine.interfaces, machine.mtu):
            return
        self._wiring[node] = machine.interfaces, machine.mtu
        commands = []
        for n in range(_WIRES):
            commands += [f"link set wire{n} down", f"link set wire{n} name spare{n}", f"address flush dev wire{n}"]
        for n, name in enumerate(machine.interfaces):
            commands += [f"link set wire{n} name {name}", f"link set wire{n} mtu {machine.mtu} up"]
            commands += [f"address add {address(node, f'eth{n}')} dev wire{n}", f"link show wire{n}"]
        self._ip(node, commands)

    def _build(self, machines):
        cables = "".join(line for node, machine in machines.items() for line in tree.cables(machine, node))
        for node, machine in machines.items():
            self._wire(node, machine)
            root = self._roots / node
            shutil.rmtree(root, ignore_errors=True)
            files = tree.Tree(root, machine, node)
            files.fill()
            files.write("/standins/cables", cables)
            self._furnish(root, files, machine)
            self._write_the_way_in(root, machine)

    def _furnish(self, root, files, machine):
        """What any Linux has, and the stand-ins."""
        for folder in ("proc/driver", "run/sshd", "old", "tmp", "standins/lib"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "tmp").chmod(0o1777)
        files.link("/var/run", "/run")
        files.link("/dev/fd", "/proc/self/fd")
        for name, minor in _DEVICES.items():
            os.mknod(root / "dev" / name, stat.S_IFCHR, os.makedev(1, minor))
            (root / "dev" / name).chmod(0o666)
        for name, source in _LIBRARIES.items():
            if machine.driver.vendor == "nvidia" or source not in ("nvml.c", "cuda.c"):
                shutil.copy(hardware.library(source, name), root / "standins/lib")
        if machine.job.plugin:
            shutil.copy(hardware.library("net_plugin.c", "libnccl-net.so"), root / "standins/lib")

    def _write_the_way_in(self, root, machine):
        job, user = machine.job, 0 if machine.job.root else _USER
        home = self._lab / f"home-{user}"
        variables = {
            "XDG_CACHE_HOME": home,
            "LD_LIBRARY_PATH": "/standins/lib",
            "LD_PRELOAD": "/standins/lib/kernel.so",
            "STANDIN_MEMLOCK": max(-1, job.memlock_kib << 10),
            "STANDIN_MOUNTS": "/standins/mounts",
            "STANDIN_BALANCING": "/standins/numa_balancing",
            "STANDIN_NVML": "/standins/nvml",
            "STANDIN_GPUDIRECT": int(machine.gpudirect),
            "STANDIN_PLUGIN": job.plugin,
            "STANDIN_CABLES": "/standins/cables",
        }
        (root / "standins/sshd_config").write_text(
            f"HostKey {self._lab}/host_key\nAuthorizedKeysFile {self._lab}/user_key.pub\nStrictModes no\nUsePAM no\n"
            f"SetEnv {shlex.join(_assignments(variables))}\n"
        )
        shared = {"/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", sys.prefix, sys.base_prefix, _CHECKOUT, self._lab}
        mounts = [f"{root} {root} none bind"]
        for path in sorted(filter(os.path.exists, map(str, shared))):
            if os.path.islink(path) and os.path.dirname(path) == "/":
                os.symlink(os.readlink(path), f"{root}{path}")
            else:
                mounts.append(f"{path} {root}{path} none rbind,X-mount.mkdir")
        mounts.append(f"shm {root}/dev/shm tmpfs size={job.shm_mib}m,X-mount.mkdir")
        staged = (root / "proc").rename(root / "standins/proc")
        mounts.append(f"proc {root}/proc proc X-mount.mkdir")
        mounts += [f"{staged / name} {root}/proc/{name} none bind" for name in os.listdir(staged)]
        (root / "standins/fstab").write_text("".join(f"{line}\n" for line in mounts))

        starts = waits = ""
        for pid, name in enumerate(tree.processes(machine) if job.within != "pod" else (), tree.FIRST_PID):
            (root / "standins" / name).symlink_to(shutil.which("sleep"))
            starts += f"{root}/standins/{name} infinity >/dev/null 2>&1 &\n"
            waits += f"while grep -qx sh {root}/proc/{pid}/comm; do :; done\n"  # its path is about to go
        become = "" if job.root else f"setpriv --reuid {user} --regid {user} --clear-groups"
        if job.within == "enroot":
            become += " unshare --map-current-user"
        first, login = (job.given, {}) if job.within == "pod" else ({}, job.given)
        own = {"PATH": PATH, "HOME": home, **variables, **login}
        inside = f"""{starts}
            mount --all --fstab {root}/standins/fstab
            {waits}
            cd {root}
            pivot_root . old
            umount --lazy /old
            {become} env -i {shlex.join(_assignments(own))} "$@"
            exit"""
        pid = (self._lab / root.name / "pid").read_text().strip()
        enter = ["nsenter", "-t", pid, "--net", "--uts", "unshare", "--mount", "--pid", "--fork", "--kill-child"]
        words = [*enter, "env", "-i", *_assignments({"PATH": PATH, **first}), "sh", "-ec", inside, "init"]
        root.with_suffix(".enter").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        root.with_suffix(".enter").chmod(0o755)


def _assignments(variables):
    return [f"{name}={value}" for name, value in variables.items()]


def _serve():
    crew = _Crew()
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(crew, method)(*arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
