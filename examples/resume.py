"""A small job that can be restarted: it saves a checkpoint every few steps, and resumes from the last.

Every node must see the checkpoint's folder. However often it is interrupted, it ends with the same weights.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--pause", type=float, default=0.05, help="seconds in each step, in place of real work")
options = parser.parse_args()


def save(state):
    """Under another name first, so that a job that is ended meanwhile still has the last one whole."""
    draft = options.checkpoint.with_suffix(".draft")
    torch.save(state, draft)
    os.replace(draft, options.checkpoint)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
first = 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    model.load_state_dict(saved["model"])
    first = saved["step"]
if rank == 0:
    print(f"starting at step {first}", flush=True)

for step in range(first, options.steps):
    # A batch depends only on its step and rank, so a resumed job sees the same data.
    batch = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * size + rank))
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    for weights in model.parameters():
        dist.all_reduce(weights.grad)
        weights.data -= 0.05 * weights.grad / size
    time.sleep(options.pause)
    if rank == 0 and (step + 1) % 10 == 0:
        save({"model": model.state_dict(), "step": step + 1})
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

if rank == 0:
    digest = hashlib.sha256(str([weights.tolist() for weights in model.parameters()]).encode()).hexdigest()
    print(f"trained on {size} ranks; weights {digest[:12]}", flush=True)
dist.barrier()
dist.destroy_process_group()
