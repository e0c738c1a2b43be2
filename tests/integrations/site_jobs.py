"""One small job under each trainer, which notes the step, rate and samples of every update."""

import multiprocessing
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

import hsgd
from hsgd.engine.observers import Observer
from tests.helpers import as_under_torchrun, flat
from tests.integrations.trainer_jobs import QUIET

RATE = 0.01


class Died(Exception):
    pass


class Noting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.zeros(1)), []

    def forward(self, labels):
        if self.training:
            self.seen += labels.int().tolist()
        return {"loss": (self.weight - labels).square().mean() / 2}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@dataclass
class Job:
    """Its settings, and what it did. ``updates`` has the run's count and the rate of each."""

    folder: Path
    name: str = "trainer"
    data: range = range(400)
    max_steps: int | None = None
    epochs: int | None = None
    accumulate: int = 1
    batch_size: int = 2
    period: int = 5
    quorum: int = 1
    save_every: int | None = None
    resume: int | None = None
    dies_at: int | None = None
    pause: tuple[int, int] | None = None
    step_seconds: float = 0
    loader_workers: int = 0
    shards: int = 1
    order: list | None = None
    streams: bool = False
    settings: dict = field(default_factory=dict)
    #: By the run's count, what its owner does before that update, once.
    orders: dict = field(default_factory=dict)

    updates: list = field(default_factory=list)
    counts: list = field(default_factory=list)
    samples: list = field(default_factory=list)
    evaluations: int = 0
    count: int = 0
    weight: float = 0

    @property
    def own(self):
        return self.folder / self.name

    @property
    def dataset(self):
        return [{"labels": torch.tensor(float(each))} for each in self.data]

    @property
    def training_set(self):
        return Stream(self.dataset) if self.streams else self.dataset

    @property
    def context(self):
        return "fork" if self.loader_workers else None

    def arguments(self):
        sites = hsgd.Sites(
            self.folder / "store", self.name, quorum=self.quorum, grace=timedelta(seconds=5)
        )
        options = {"sites": sites, "timeout": timedelta(seconds=40)}
        return {
            "levels": [hsgd.Level(self.period)],
            "options": options,
            "attach": self.attach,
            "shards": self.shards,
        }

    def attach(self, optimizer):
        self.optimizer = optimizer
        optimizer.register_step_pre_hook(self.before_update)
        if self.pause:
            optimizer.run.observers.append(Pausing(self, optimizer.run))

    def before_update(self, optimizer, *_):
        if self.dies_at is not None and optimizer.steps >= self.dies_at:
            raise Died
        if (order := self.orders.pop(optimizer.steps, None)) and dist.get_rank() == 0:
            order(hsgd.Run(self.folder / "store"))
        self.updates.append((optimizer.steps, optimizer.param_groups[0]["lr"]))
        time.sleep(self.step_seconds)

    def loader(self):
        return DataLoader(
            self.training_set,
            self.batch_size,
            shuffle=not (self.order or self.streams),
            sampler=self.order,
            num_workers=self.loader_workers,
            multiprocessing_context=self.context,
        )

    def run(self, trainer):
        model = Noting()
        multiprocessing.current_process().daemon = False  # A loader may start workers.
        try:
            self.count = as_under_torchrun(trainer, self, model)
        except Died:
            pass
        finally:
            if "optimizer" in vars(self):
                vars(self).pop("optimizer").close()
        self.samples, self.weight = model.seen, flat([model.weight]).item()
        return self


def plain_site(job, until, finishes=False):
    """Another site takes the run to this step, on no data set, and leaves."""
    model = Noting()
    inner, named = torch.optim.SGD(model.parameters(), RATE), Whole(model)
    sites = hsgd.Sites(job.folder / "store", f"until-{until}", quorum=1)
    optimizer = hsgd.HSGD(inner, [hsgd.Level(job.period)], model=named, sites=sites)
    while optimizer.steps < until:
        optimizer.zero_grad()
        model(torch.ones(1))["loss"].backward()
        optimizer.step()
    if finishes:
        optimizer.finish()
    optimizer.close()
    return model.weight.item()


class Pausing(Observer):
    """From one step of the run to another, a plain site trains alone."""

    def __init__(self, job, run):
        self.job, self.run = job, run

    def on_global_round(self, *, finished):
        if self.run.steps == self.job.pause[0]:
            with self.run.away():
                plain_site(self.job, self.job.pause[1])


class Whole(nn.Module):
    """Its parameter has the name that it has in the Lightning module."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, labels):
        return self.network(labels)


def with_trainer(job, model):
    from transformers import TrainerCallback, TrainingArguments

    from hsgd.integrations.transformers import HSGDTrainer

    class Watching(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            job.counts.append(state.global_step)

        def on_evaluate(self, *_, **__):
            job.evaluations += 1

    arguments = TrainingArguments(
        job.own,
        max_steps=job.max_steps or -1,
        num_train_epochs=job.epochs or 1,
        lr_scheduler_type="cosine",
        optim="sgd",
        max_grad_norm=0,
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=job.accumulate,
        dataloader_num_workers=job.loader_workers,
        dataloader_multiprocessing_context=job.context,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 500,
        use_cpu=True,
        disable_tqdm=True,
        **{"eval_strategy": "epoch", "learning_rate": RATE} | job.settings,
    )
    data = job.dataset
    trainer = HSGDTrainer(
        Whole(model),
        arguments,
        train_dataset=job.training_set,
        eval_dataset=data[:2],
        callbacks=[Watching()],
        **job.arguments(),
    )
    if job.order:
        trainer._get_train_sampler = lambda _: job.order
    trainer.train(job.resume and str(job.own / f"checkpoint-{job.resume}"))
    job.logs = trainer.state.log_history
    return trainer.state.global_step


def with_lightning(job, model, scheduler=None, loader=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from hsgd.integrations.lightning import HSGDStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = model

        def train_dataloader(self):
            return loader(self.trainer.strategy.hsgd) if loader else job.loader()

        def training_step(self, batch, index):
            if index % job.accumulate == 0:
                job.counts.append(self.global_step)
            return self.network(**batch)["loss"]

        def validation_step(self, _):
            job.evaluations += 1

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), RATE)
            if scheduler:
                return [optimizer], [scheduler(optimizer)]
            cosine = CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cosine, "interval": "step"}]

    saver = ModelCheckpoint(
        job.own,
        "checkpoint-{step}",
        auto_insert_metric_name=False,
        save_top_k=-1,
        every_n_train_steps=job.save_every,
    )
    trainer = lightning.Trainer(
        strategy=HSGDStrategy(**job.arguments()),
        accelerator="cpu",
        devices=dist.get_world_size(),
        max_steps=job.max_steps or -1,
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        callbacks=[saver] if job.save_every else [],
        enable_checkpointing=bool(job.save_every),
        num_sanity_val_steps=0,
        use_distributed_sampler=not job.order,
        **QUIET | job.settings,
    )
    path = job.resume and job.own / f"checkpoint-{job.resume}.ckpt"
    trainer.fit(Module(), val_dataloaders=DataLoader(job.dataset[:2], 2), ckpt_path=path)
    return trainer.global_step


def with_accelerate(job, model, has_scheduler=True, gives_length=True):
    from hsgd.integrations.accelerate import HSGDAccelerator

    length = {"max_steps": job.max_steps, "epochs": job.epochs} if gives_length else {}
    accelerator = HSGDAccelerator(
        cpu=True, gradient_accumulation_steps=job.accumulate, **job.arguments(), **length
    )
    held_out, loader = accelerator.prepare(DataLoader(job.dataset[:2], 2), job.loader())
    per_epoch = -(-len(loader) // job.accumulate)
    steps = job.max_steps or job.epochs * per_epoch
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    cosine = has_scheduler and CosineAnnealingLR(optimizer, steps * accelerator.num_processes)
    model, optimizer, cosine = accelerator.prepare(Whole(model), optimizer, cosine)
    first_epoch, done = divmod(job.resume or 0, per_epoch)
    rest = loader
    if job.resume:
        accelerator.load_state(job.own / f"checkpoint-{job.resume}")
        rest = accelerator.skip_first_batches(loader, done * job.accumulate)
    for epoch in range(first_epoch, -(-steps // per_epoch)):
        model.train()
        for batch in rest if epoch == first_epoch else loader:
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    job.counts.append(accelerator.hsgd.steps)
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                if cosine:
                    cosine.step()
            if job.save_every and accelerator.hsgd.steps % job.save_every == 0:
                accelerator.save_state(job.own / f"checkpoint-{accelerator.hsgd.steps}")
        model.eval()
        job.evaluations += len(list(held_out))
    accelerator.finish()
    return accelerator.hsgd.steps
