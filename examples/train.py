"""The smallest distributed job: it adds up a 1 from every rank."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
if dist.get_rank() == 0:
    print(f"trained on {int(total)} ranks")
dist.destroy_process_group()
