"""One site of a run, for a scheduler that may stop it and start it again at any time.

torchrun --standalone --nproc-per-node 2 cluster_site.py STORE SITE CHECKPOINTS [EPOCHS]

It exits with 0 once the run has ended, and with 143 once it has saved after SIGTERM.
slurm_site.sh and kubernetes_site.yaml run it. It needs hsgd[sites].
"""

import contextlib
import math
import os
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

import hsgd

SAVE_EVERY = 500


def say(message: str) -> None:
    if os.environ["RANK"] == "0":
        print(message, flush=True)


def train(store: str, site: str, checkpoints: str, epochs: int) -> bool:
    """Return whether the run has ended."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    hsgd.init_process_group()
    samples = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(samples, samples.sum(-1, keepdim=True))
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = hsgd.HSGD(
        torch.optim.AdamW(model.parameters(), 0.02),
        [hsgd.Level(5), hsgd.Level(50)],
        model=model,
        sites=hsgd.Sites(store, site, quorum=1),
    )
    batches = hsgd.SharedBatches(optimizer, data, batch_size=32, epochs=epochs)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: (1 + math.cos(math.pi * batches.progress)) / 2
    )
    # The store has the model and the place in the data. A checkpoint adds AdamW's state.
    with contextlib.suppress(hsgd.NoCheckpoint):
        hsgd.load(checkpoints, model, optimizer)
    say(f"Starting at step {optimizer.steps}")

    loader = DataLoader(data, batch_sampler=batches, num_workers=1)
    # close() tells the other sites not to wait for this one.
    with hsgd.StopSignal(optimizer) as stop, contextlib.closing(optimizer):
        for taken, (inputs, targets) in enumerate(loader, 1):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            scheduler.step()
            if (stopping := stop.agreed()) or taken % SAVE_EVERY == 0:
                hsgd.save(checkpoints, model, optimizer)
                say(f"Saved at step {optimizer.steps}, loss {loss.item():.4f}")
            if stopping:
                say("Stopped by a signal")
                return False
        optimizer.finish()
    say(f"The run has ended at step {optimizer.steps}")
    return True


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    epochs = int(sys.argv[4]) if len(sys.argv) > 4 else 20
    has_ended = train(sys.argv[1], sys.argv[2], sys.argv[3], epochs)
    torch.distributed.destroy_process_group()
    sys.exit(0 if has_ended else 143)
