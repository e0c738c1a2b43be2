"""Jobs that train from a DataLoader's workers until a signal comes, and then save.

python -m tests.checkpoint.signalled_jobs FOLDER TRAINER
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import hsgd
from tests.integrations.trainer_jobs import QUIET, Pulled

LEVELS, STEPS = [hsgd.Level(3)], 10**5


class Ones(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        return {"labels": torch.tensor(1.0)}


def note_step(folder):
    (folder / f"training-{os.environ['RANK']}").touch()


def plain(folder):
    """One loader of each kind. The first three have started before the optimizer exists."""
    hsgd.init_process_group()
    methods = "fork", "spawn", "forkserver"
    loaders = [
        DataLoader(Ones(), num_workers=1, multiprocessing_context=method, persistent_workers=True)
        for method in methods
    ]
    passes = [iter(loader) for loader in loaders]
    model = Pulled()
    optimizer = hsgd.HSGD(torch.optim.SGD(model.parameters(), 0.1), LEVELS, model=model)
    with hsgd.StopSignal(optimizer) as stop:
        for batches in zip(*passes, DataLoader(Ones(), num_workers=1), strict=True):
            model(**batches[0])["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            note_step(folder)
            if stop.agreed():
                break
        for loader in loaders:  # Their workers must still be able to deliver.
            next(iter(loader))
        hsgd.save(folder / "saved", model, optimizer)


def in_accelerate(folder):
    from hsgd.integrations.accelerate import HSGDAccelerator

    accelerator, model = HSGDAccelerator(LEVELS, cpu=True), Pulled()
    given = model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(Ones(), num_workers=1)
    model, optimizer, loader = accelerator.prepare(*given)
    with hsgd.StopSignal(accelerator.hsgd) as stop:
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            note_step(folder)
            if stop.agreed():
                accelerator.save_state(folder / "saved")
                break


def in_transformers(folder):
    from transformers import TrainerCallback, TrainingArguments

    from hsgd.integrations.transformers import HSGDTrainer

    class Noting(TrainerCallback):
        def on_step_end(self, *_, **__):
            note_step(folder)

    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        dataloader_num_workers=1,
        enable_jit_checkpoint=True,
        save_steps=STEPS,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = HSGDTrainer(
        Pulled(), arguments, train_dataset=Ones(), callbacks=[Noting()], levels=LEVELS
    )
    trainer.train()


def in_lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from hsgd.integrations.lightning import HSGDStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Pulled()

        def training_step(self, batch):
            note_step(folder)
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        strategy=HSGDStrategy(LEVELS),
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=STEPS,
        callbacks=[ModelCheckpoint(folder, "saved", save_on_exception=True, save_top_k=0)],
        **QUIET,
    )
    trainer.fit(Module(), DataLoader(Ones(), num_workers=1, persistent_workers=True))


JOBS = {
    "plain": plain,
    "accelerate": in_accelerate,
    "transformers": in_transformers,
    "lightning": in_lightning,
}

if __name__ == "__main__":
    JOBS[sys.argv[2]](Path(sys.argv[1]))
