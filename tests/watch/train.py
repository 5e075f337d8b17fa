"""A Gloo job whose last rank does one thing in each attempt: `train.py WHAT...`. It counts its own attempts."""

import os
import pathlib
import sys
import time

import torch
import torch.distributed as dist

CHECKPOINT_SECONDS = 12


def checkpoint():
    deadline = time.monotonic() + CHECKPOINT_SECONDS
    while time.monotonic() < deadline:
        torch.save(torch.ones(1 << 17), "checkpoint.pt")
        time.sleep(0.05)


def misbehave(what):
    if what == "hang":
        time.sleep(3600)  # hang
    elif what == "spin":
        while what: ...  # fmt: skip  # spin
    elif what == "bug":
        raise KeyError("learning_rate")
    elif what == "worker" and not os.fork():  # keeps the connections open, so that the peers wait as NCCL's do
        os.setsid()
        time.sleep(3600)
    elif what == "checkpoint":
        checkpoint()


torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
if rank == last:
    with open("attempts", "a") as attempts:
        print(os.uname().nodename, file=attempts)
for step in range(10):
    dist.all_reduce(torch.ones(4))
    time.sleep(0.05)
    if step == 5 and rank == last:
        for what in sys.argv[len(pathlib.Path("attempts").read_text().split())].split("+"):
            misbehave(what)
dist.barrier()
if rank == 0:
    print("trained")
dist.destroy_process_group()
