"""Real Slurm on a lab: munged and slurmctld in the head namespace, and a slurmd on each node. All end with the lab."""

import os
import shlex
import shutil
import stat

import pytest

from tests.lab.cluster import PATH

# The files are where Slurm looks by default, because hooks get no SLURM_CONF.
_CONFIGURATION = "/etc/slurm"


class Slurm:
    def __init__(self, lab, *settings, gpus=0, cpus=8, topology=None):
        """`settings` are more lines for slurm.conf. Each node gets `gpus` GRES, which are copies of /dev/null."""
        if not shutil.which("slurmctld", path=PATH):
            pytest.skip("needs Slurm, which `make test` installs")
        self.lab = lab
        self.folder = lab.folder / "slurm"
        self.env = {"SLURM_CONF": f"{_CONFIGURATION}/slurm.conf"}  # for Lab.run
        self._write_files([*settings, *["TopologyPlugin=topology/tree"] * bool(topology)], gpus, cpus)
        (self.folder / "etc/topology.conf").write_text(topology or "")
        mount = f"mount --bind {self.folder}/etc {_CONFIGURATION}"
        lab.sh(f"""
            {mount}
            {"; ".join(f"{shlex.join(lab.inside(node))} {mount}" for node in lab.specs)}
            mkdir /run/munge
            mungekey --create --keyfile {self.folder}/munge.key
            munged --force --key-file {self.folder}/munge.key --seed-file {self.folder}/munge.seed \\
                --log-file {self.folder}/munged.log
        """)
        self.start_controller()
        for node in lab.specs:
            self.start_slurmd(node)
        lab.wait_until(lambda: all(self.state(node)[0].startswith(("idle", "drain")) for node in lab.specs), seconds=60)

    def run(self, *words, env=None, **options):
        """A client such as srun, on the head node."""
        return self.lab.run(*words, env=self.env | (env or {}), **options)

    def state(self, node):
        """Such as ("idle", "none") or ("drained", "the reason")."""
        shown = self.run("sinfo", "--noheader", "--nodes", node, "--format", "%T|%E").stdout.strip()
        return tuple(shown.partition("|")[::2])

    def log(self, node):
        return (self.folder / f"{node}.log").read_text()

    def start_controller(self):
        self.lab.sh("slurmctld")
        self.lab.wait_until(lambda: self.run("scontrol", "ping").returncode == 0, seconds=60)

    def stop_controller(self):
        self._stop("slurmctld")

    def start_slurmd(self, node):
        memlock = self.lab.specs[node].memlock
        done = self.lab.run_on(node, *([] if memlock is None else ["prlimit", f"--memlock={memlock}"]), "slurmd")
        assert done.returncode == 0, done.stderr

    def stop_slurmd(self, node):
        """As in a crash: the controller still takes the node for up."""
        self._stop(node)

    def _stop(self, name):
        self.lab.sh(f"kill -KILL {(self.folder / f'{name}.pid').read_text().strip()}")

    def _write_files(self, settings, gpus, cpus):
        folder, etc = self.folder, self.folder / "etc"
        etc.mkdir(parents=True)
        nodes = ",".join(self.lab.specs)
        lines = [
            "ClusterName=lab",
            "SlurmctldHost=head",
            "SlurmUser=root",
            f"StateSaveLocation={folder}/state",
            f"SlurmdSpoolDir={folder}/spool-%n",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmctldLogFile={folder}/slurmctld.log",
            f"SlurmdPidFile={folder}/%n.pid",
            f"SlurmdLogFile={folder}/%n.log",
            "SlurmdParameters=config_overrides",
            "ProctrackType=proctrack/linuxproc",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1",
            "MailProg=/bin/true",
            f"TaskProlog={folder}/task-prolog",
            "GresTypes=gpu",
            f"NodeName={nodes} CPUs={cpus}" + (f" Gres=gpu:{gpus}" if gpus else ""),
            "PartitionName=main Nodes=ALL Default=YES",
            *settings,
        ]
        (etc / "slurm.conf").write_text("\n".join(lines) + "\n")
        (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or slurmd looks for a mount that nodes lack
        (etc / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{index}\n" for index in range(gpus)))
        for index in range(gpus):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)

        # A task gets the submitter's variables and not slurmd's, so this gives it the stand-ins of its own node.
        environments = self.lab.environments
        everywhere = {name for env in environments.values() for name in env}
        for node, env in environments.items():
            changes = [f"export {name}={env[name]}" if name in env else f"unset {name}" for name in everywhere]
            (folder / f"{node}.env").write_text("\n".join(changes) + "\n")
        (folder / "task-prolog").write_text(f'#!/bin/sh\nexec /bin/cat "{folder}/$SLURMD_NODENAME.env"\n')
        (folder / "task-prolog").chmod(0o755)
