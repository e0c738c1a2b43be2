"""DDP inside each pair of workers, and H-SGD between the pairs.

Run: torchrun --standalone --nproc-per-node 4 ddp_inside_groups.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hsgd import HSGD, Level

dist.init_process_group()
torch.manual_seed(dist.get_rank())
inputs = torch.randn(130, 32, 8)
targets = inputs.sum(-1, keepdim=True)

pair, _ = dist.new_subgroups(group_size=2)
model = DistributedDataParallel(torch.nn.Linear(8, 1), process_group=pair)
# DDP keeps a pair equal, so the inner level needs no rounds of its own. Listing it with the global
# period tells hsgd who is near whom, and one model crosses the slow link instead of two.
levels = [Level(20, group_size=2), Level(20)]
optimizer = HSGD(torch.optim.AdamW(model.parameters(), lr=0.05), levels, model=model)
for batch, target in zip(inputs, targets, strict=True):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), target).backward()
    optimizer.step()
optimizer.finish()

if dist.get_rank() == 0:
    error = torch.nn.functional.mse_loss(model.module(inputs), targets).item()
    print(f"steps {optimizer.steps}, error {error:.4f}")
dist.destroy_process_group()
