"""Changing a machine of the gallery, and entering its tree."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import msgspec

from preflight.job.tables import as_record
from tests.gallery.machine import Machine, load, merged
from tests.gallery.tree import Tree
from tests.lab import hardware

# Root without its power over files, in namespaces that end with it and have no network.
_ENTER = """
    mkdir -p sys/devices/system dev/shm
    mount --rbind /sys/devices/system sys/devices/system
    for name in null zero urandom; do : > dev/$name; mount --bind /dev/$name dev/$name; done
    mount --rbind sys /sys
    mount --rbind dev /dev
    exec setpriv --bounding-set=-dac_override,-dac_read_search --inh-caps=-all env "$@"
"""


def changed(name, **changes):
    return as_record(merged(msgspec.to_builtins(load(name)), changes), Machine)


def built(root, machine):
    files = Tree(root, msgspec.structs.replace(machine, adapters={}), "n1")
    files.fill()
    return files


def run_in(root, *words, stdin=b""):
    headers = f"-I{hardware.tool('rocm-smi/include')}"
    preload = f"LD_PRELOAD={hardware.library('kfd.c', 'kfd.so', headers)}"
    enter = ["unshare", "--mount", "--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    env = {"PATH": os.environ["PATH"], "HOME": str(root), "LD_LIBRARY_PATH": f"{root}/lib"}
    command = [*enter, "sh", "-ec", _ENTER, "enter", preload, *words]
    done = subprocess.run(command, input=stdin, capture_output=True, cwd=root, env=env, timeout=600)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout


def ask(root, *requests):
    """Each is the name of a function of inside.py, and its arguments."""
    return pickle.loads(
        run_in(root, sys.executable, Path(__file__).with_name("inside.py"), stdin=pickle.dumps(requests))
    )
