"""Small models and a Lightning run, for the trainers' tests."""

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.data import DataLoader

from tests.helpers import flat, showing_neighbours

QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)


class Pulled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(1, 1, bias=False) for _ in range(2))
        for each in self.parameters():
            nn.init.zeros_(each)

    def forward(self, labels):
        ones = torch.ones_like(labels).view(-1, 1)
        errors = (each(ones).flatten() - labels for each in (self.first, self.second))
        return {"loss": sum(each.square().mean() for each in errors) / 2}


def targets(count=80):
    """Trainers deal them to the ranks in turn."""
    return torch.arange(count) % 2 * 10.0


def two_optimizers(model):
    return [optim.SGD(model.first.parameters(), 0.1), optim.SGD(model.second.parameters(), 0.2)]


def fit(strategy, callbacks=(), on_step=None, several=False, batches=None, path=None, **settings):
    """The module, whose ``seen`` are its weights at each validation; and the trainer."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.seen, self.automatic_optimization = Pulled(), [], not several

        def training_step(self, batch):
            if on_step:
                on_step(self.global_step)
            loss = self.network(batch)["loss"]
            if several:
                self.manual_backward(loss)
                for each in self.optimizers():
                    each.step()
                self.zero_grad()
            return loss

        def validation_step(self, _):
            self.seen.append(flat(self.parameters()))

        def configure_optimizers(self):
            return two_optimizers(self.network) if several else optim.SGD(self.parameters(), 0.1)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([targets()[dist.get_rank()]] * (batches or 4))

    settings = {
        "max_epochs": 4,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
    } | settings
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=dist.get_world_size(),
        callbacks=list(callbacks),
        **QUIET | settings,
    )
    module = Module()
    trainer.fit(module, DataLoader(Stream()), DataLoader(targets(4)), ckpt_path=path)
    return module, trainer


def tiny_gpt(vocabulary=300):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=2, n_head=2, **sizes))


class Watch:
    """Which updates were followed by a message before the next one ended; what evaluation saw."""

    def __init__(self):
        self.evaluated, self._profile = [], torch.autograd.profiler.profile()

    def __enter__(self):
        self._neighbours = showing_neighbours()
        self._neighbours.start()
        self._profile.__enter__()
        return self

    def __exit__(self, *error):
        self._profile.__exit__(*error)
        self._neighbours.stop()

    def update_ended(self, step):
        with torch.profiler.record_function(f"update {step}"):
            pass

    def talking(self):
        step, found = 1, set()
        for event in sorted(self._profile.function_events, key=lambda e: e.time_range.start):
            if event.name.startswith("update "):
                step = int(event.name.split()[1]) + 1
            elif event.name.startswith(("gloo:", "c10d::", "neighbour")):
                found.add(step)
        return found
