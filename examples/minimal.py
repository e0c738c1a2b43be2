"""A training script under H-SGD. Run: torchrun --standalone --nproc-per-node 4 minimal.py"""

import torch
import torch.distributed as dist

from hsgd import HSGD, Level

dist.init_process_group()
torch.manual_seed(dist.get_rank())
inputs = torch.randn(100 + 10 * dist.get_rank(), 32, 8)  # each worker has its own number of batches
targets = inputs.sum(-1, keepdim=True)

model = torch.nn.Linear(8, 1)
optimizer = HSGD(
    torch.optim.AdamW(model.parameters(), lr=0.05),
    [Level(5, groups="host"), Level(50)],
    model=model,
    weight=len(inputs),
)
for batch, target in zip(inputs, targets, strict=True):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), target).backward()
    optimizer.step()
optimizer.finish()

if dist.get_rank() == 0:
    error = torch.nn.functional.mse_loss(model(inputs), targets).item()
    print(f"steps {optimizer.steps}, error {error:.4f}")
dist.destroy_process_group()
