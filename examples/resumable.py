"""A script that survives restarts and SIGTERM.

torchrun --standalone --nproc-per-node 4 --max-restarts 3 resumable.py FOLDER [STEPS]
"""

import contextlib
import sys

import torch

import hsgd

hsgd.init_process_group()
directory, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 200
model = torch.nn.Linear(8, 1)
levels = [hsgd.Level(5, groups="host"), hsgd.Level(50)]
optimizer = hsgd.HSGD(torch.optim.AdamW(model.parameters()), levels, model=model)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 50 * 0.99**step)


def loss_at(step: int) -> torch.Tensor:
    """Batches follow from the step, so there is no reader's position to save."""
    random = torch.Generator().manual_seed(step * 1000 + optimizer.worker)
    inputs = torch.randn(32, 8, generator=random)
    return torch.nn.functional.mse_loss(model(inputs), inputs.sum(-1, keepdim=True))


with contextlib.suppress(hsgd.NoCheckpoint):
    scheduler.load_state_dict(hsgd.load(directory, model, optimizer))
first_step = optimizer.steps
with hsgd.StopSignal(optimizer) as stop:
    for step in range(first_step, steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()
        scheduler.step()
        if (stopping := stop.agreed()) or optimizer.steps % 20 == 0:
            hsgd.save(directory, model, optimizer, scheduler.state_dict())
        if stopping:
            sys.exit(143)
optimizer.finish()

if optimizer.worker == 0:
    print(f"from step {first_step}, steps {optimizer.steps}, error {loss_at(steps).item():.4f}")
torch.distributed.destroy_process_group()
