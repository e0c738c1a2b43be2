"""Lightning, accelerate and the Trainer give the plain loop's result, on real ranks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import hsgd
from hsgd import Level
from tests.helpers import as_under_torchrun, flat, nesterov, wrap
from tests.integrations.trainer_jobs import Watch

LEVELS = [Level(4, outer_optimizer=nesterov(), compress="int8", overlap_steps=1)]
UPDATES, ACCUMULATE, CLIP, SAVED_AT = 11, 2, 0.5, 4
#: Rounds begin after 4 and 8, and land after 5 and 9. Steps 1 and 11 start and end the run.
QUIET = {2, 3, 6, 7, 10}

OPTIONS = {}


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, inputs, labels=None):
        return {
            "loss": (self.layers(inputs).float() - inputs.sum(-1, keepdim=True)).square().mean()
        }


def samples():
    """Sample i is for worker i % 2, as every trainer deals them."""
    inputs = torch.randn(2 * ACCUMULATE * UPDATES, 3, generator=torch.Generator().manual_seed(0))
    return inputs + torch.arange(len(inputs)).unsqueeze(1) % 2


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)


def plain_loop(precision):
    """The mean at the saved step, and the final model."""
    model = Network()
    inner, scheduler = optimizer_and_scheduler(model)
    optimizer = wrap(None, inner, LEVELS, model=model)
    for batches in samples()[dist.get_rank() :: 2].view(UPDATES, ACCUMULATE, 1, 3):
        optimizer.zero_grad()
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = model(batch)["loss"]
            (loss / ACCUMULATE).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        if optimizer.steps == SAVED_AT:
            with optimizer.averaged():
                mean = flat(model.parameters())
    optimizer.finish()
    return mean, flat(model.parameters())


def with_lightning(folder, precision, resume, watch):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    from hsgd.integrations.lightning import HSGDStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network(seed=resume)

        def training_step(self, batch):
            loss = self.network(batch)["loss"]
            overflows = precision == "overflow" and self.global_rank and self.global_step == 3
            return loss * (torch.inf if overflows else 1)

        def on_train_batch_start(self, *_):
            watch.update_ended(self.global_step)

        def validation_step(self, _):
            watch.evaluated.append(flat(self.parameters()))

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Stream(torch.utils.data.IterableDataset):
        """Lightning does not restore a plain loader's position."""

        def __iter__(self):
            return iter(samples()[dist.get_rank() :: 2][resume * SAVED_AT * ACCUMULATE :])

    scaling = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", 8.0))
    trainer = lightning.Trainer(
        strategy=HSGDStrategy(LEVELS, options=OPTIONS),
        accelerator="cpu",
        devices=2,
        max_steps=UPDATES,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=CLIP,
        **{"bf16": {"precision": "bf16-mixed"}, "overflow": {"plugins": scaling}}.get(
            precision, {}
        ),
        val_check_interval=SAVED_AT * ACCUMULATE,
        num_sanity_val_steps=0,
        callbacks=ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=False),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, saved = Module(), folder / f"step={SAVED_AT}.ckpt"
    loaders = torch.utils.data.DataLoader(Stream()), torch.utils.data.DataLoader(samples()[:2])
    trainer.fit(module, *loaders, ckpt_path=saved if resume else None)
    assert trainer.strategy.optimizer.steps == UPDATES
    return flat(torch.load(saved)["state_dict"].values()), flat(module.parameters())


def with_accelerate(folder, precision, resume, watch):
    from hsgd.integrations.accelerate import HSGDAccelerator

    accelerator = HSGDAccelerator(
        LEVELS,
        options=OPTIONS,
        cpu=True,
        mixed_precision=precision,
        gradient_accumulation_steps=ACCUMULATE,
        step_scheduler_with_optimizer=False,
        max_steps=UPDATES,
    )
    model = Network(seed=resume)
    optimizer, scheduler, model, loader = accelerator.prepare(
        *optimizer_and_scheduler(model), model, torch.utils.data.DataLoader(samples())
    )
    if resume:
        accelerator.load_state(folder / "state")
        loader = accelerator.skip_first_batches(loader, SAVED_AT * ACCUMULATE)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            if accelerator.optimizer.steps == SAVED_AT:
                with accelerator.averaged():
                    watch.evaluated.append(flat(model.parameters()))
                accelerator.save_model(model, folder)
                accelerator.save_state(folder / "state")
            watch.update_ended(accelerator.optimizer.steps)
    accelerator.finish()
    return exported(folder), flat(model.parameters())


def with_trainer(folder, precision, resume, watch):
    from transformers import TrainerCallback, TrainingArguments

    from hsgd.integrations.transformers import HSGDTrainer

    class Watching(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            watch.update_ended(state.global_step)

        def on_prediction_step(self, *_, model, **__):
            watch.evaluated.append(flat(model.parameters()))

    arguments = TrainingArguments(
        folder,
        max_steps=UPDATES,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATE,
        max_grad_norm=CLIP,
        bf16=precision == "bf16",
        use_cpu=True,
        train_sampling_strategy="sequential",
        eval_strategy="steps",
        eval_steps=SAVED_AT,
        save_steps=SAVED_AT,
        logging_steps=1,
        disable_tqdm=True,
    )
    model, data = Network(seed=resume), [{"inputs": each, "labels": 0} for each in samples()]
    trainer = HSGDTrainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        optimizers=optimizer_and_scheduler(model),
        callbacks=[Watching()],
        levels=LEVELS,
        options=OPTIONS,
    )
    saved = folder / f"checkpoint-{SAVED_AT}"
    trainer.train(str(saved) if resume else None)
    assert sum("loss" in each for each in trainer.state.log_history) == UPDATES
    return exported(saved), flat(model.parameters())


def exported(folder):
    tensors = load_file(folder / "model.safetensors")
    return flat(tensors[name] for name in Network().state_dict())


def run(trainer, folder, precision, resume):
    with Watch() as watch:
        saved, final = as_under_torchrun(trainer, folder, precision, resume, watch)
    return saved, final, watch.evaluated, watch.talking()


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_trainer])
@pytest.mark.sampled(4)
def test_a_trainer_matches_the_plain_loop_and_resumes(pair, tmp_path, trainer, precision):
    mean, expected = pair(plain_loop, precision)[0]
    for saved, final, evaluated, talking in pair(run, trainer, tmp_path, precision, False):
        torch.testing.assert_close([saved, evaluated[0], final], [mean, mean, expected])
        assert SAVED_AT in talking and not talking & QUIET
    for _, resumed, *_ in pair(run, trainer, tmp_path, precision, True):
        assert torch.equal(resumed, final)


def automatically(function, *args):
    auto = hsgd.Auto(network=hsgd.Network.regular([2], [1e9]), step_seconds=1.0)
    with mock.patch(f"{__name__}.LEVELS", auto):
        return function(*args)


@pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_trainer])
@pytest.mark.sampled(3)
def test_a_trainer_takes_the_automatic_mode(pair, tmp_path, trainer):
    _, expected = pair(automatically, plain_loop, "no")[0]
    for _, final, _, talking in pair(automatically, run, trainer, tmp_path, "no", False):
        torch.testing.assert_close(final, expected)
        assert 8 in talking and not talking & {2, 3, 5, 6, 7}  # its first period is 8


@pytest.mark.slow
def test_an_overflow_on_one_worker_under_lightning_costs_no_round(pair, tmp_path):
    (_, first, *_), (_, second, *_) = pair(run, with_lightning, tmp_path, "overflow", False)
    assert torch.equal(first, second) and first.isfinite().all()


def compiled():
    from torch._dynamo.testing import CompileCounter

    network, counter = Network(), CompileCounter()
    model = torch.compile(network, backend=counter)
    levels = [Level(2), Level(4, compress="int8", overlap_steps=1, correct_drift=True)]
    optimizer = wrap(None, model.parameters(), levels, lr=0.01, model=model)
    for batch in samples()[:10]:
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
        with optimizer.averaged():
            model(batch)
    return counter.frame_count


def test_torch_compile_does_not_recompile_after_a_round(pair):
    assert pair(compiled) == [1, 1]


def schedule_free(folder):
    from schedulefree import AdamWScheduleFree

    def train(model, optimizer, until):
        optimizer.train()
        for step in range(optimizer.steps, until):
            optimizer.zero_grad()
            model(samples()[step % 22 * 2 + dist.get_rank()])["loss"].backward()
            optimizer.step()
        optimizer.eval()

    def build():
        model = Network()
        inner = AdamWScheduleFree(model.parameters(), lr=0.05)
        return model, wrap(
            None, inner, [Level(4, average_state_every=1, compress="int8")], model=model
        )

    first, second = build(), build()
    train(*first, 50)
    hsgd.save(folder, *first)
    hsgd.load(folder, *second)
    for each in (first, second):
        train(*each, 120)
    assert torch.equal(*(flat(model.parameters()) for model, _ in (first, second)))
    return flat(first[0].parameters()), first[0](samples())["loss"].item()


def test_a_schedule_free_optimizer_trains_evaluates_and_resumes(pair, tmp_path):
    (first, loss), (second, _) = pair(schedule_free, tmp_path)
    assert torch.equal(first, second) and loss < 0.1 * Network()(samples())["loss"]


def lightning_and_schedule_free(_, __, validate, watch):
    import lightning
    from schedulefree import AdamWScheduleFree

    from hsgd.integrations.lightning import HSGDStrategy

    class Module(Network, lightning.LightningModule):
        def training_step(self, batch):
            return self(batch)["loss"]

        def validation_step(self, _):
            watch.evaluated.append(flat(self.parameters()))

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

        def on_validation_end(self):
            self.trainer.optimizers[0].train()

        def configure_optimizers(self):
            return AdamWScheduleFree(self.parameters(), lr=0.05)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    checks = {"val_check_interval": 3, "limit_val_batches": validate, "num_sanity_val_steps": 0}
    strategy, module = HSGDStrategy([Level(4, average_state_every=1)]), Module()
    trainer = lightning.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_steps=8, **quiet, **checks
    )
    trainer.fit(module, *[torch.utils.data.DataLoader(samples())] * 2)
    return None, flat(module.parameters())


@pytest.mark.slow
def test_lightning_validates_a_schedule_free_model_without_disturbing_it(pair):
    first, second = pair(run, lightning_and_schedule_free, None, None, 1)
    undisturbed = pair(run, lightning_and_schedule_free, None, None, 0)[0]
    torch.testing.assert_close([first[1], first[2][0]], [undisturbed[1], second[2][0]])


def as_a_site(trainer, folder):
    """With what the plain loop gives alone."""
    with mock.patch(f"{__name__}.LEVELS", [Level(4)]):
        expected = plain_loop("no")[1]
        with mock.patch.dict(OPTIONS, sites=hsgd.Sites(folder / "store", "trainer", quorum=2)):
            return as_under_torchrun(trainer, folder, "no", False, Watch())[1], expected


@pytest.mark.sampled(3)
@pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_trainer])
def test_a_trainer_is_a_site(pair, tmp_path, trainer):
    """The other site has no data, and next to no weight."""
    model = nn.ModuleDict({"network": Network()}) if trainer is with_lightning else Network()
    sites, inner = (
        hsgd.Sites(tmp_path / "store", "idle", quorum=2),
        torch.optim.SGD(model.parameters()),
    )
    idle = hsgd.HSGD(inner, [Level(4)], model=model, sites=sites, weight=1e-12)
    with ThreadPoolExecutor(1) as thread, contextlib.closing(idle):
        finishing = thread.submit(idle.finish)
        ends = pair(as_a_site, trainer, tmp_path)
        finishing.result(60)
    assert all(torch.equal(each, flat(model.parameters())) for each, _ in ends)
    torch.testing.assert_close(*ends[0])
