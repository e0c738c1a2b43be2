"""Callbacks, pre-emption, several optimizers and shards in the trainers.

One weight is pulled to 0 on worker 0 and to 10 on worker 1. That is linear, so whatever the period,
the workers' mean must equal what the same trainer gives under DDP.
"""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim

import hsgd
from hsgd import Level
from tests.helpers import as_under_torchrun, flat, outcome
from tests.integrations.trainer_jobs import Pulled, fit, targets, tiny_gpt, two_optimizers

RARELY = [Level(50)]


def strategy_of(ours, **options):
    from hsgd.integrations.lightning import HSGDStrategy

    return HSGDStrategy(RARELY, **options) if ours else "ddp"


def averaging_weights(folder, name, ours):
    from lightning.pytorch import callbacks

    averaging = {
        "mean": callbacks.WeightAveraging(),
        "swa": callbacks.StochasticWeightAveraging(0.05, 2, 1, device=None),
    }[name]
    saving = callbacks.ModelCheckpoint(folder, str(ours))
    module, _ = fit(strategy_of(ours), [averaging, saving], enable_checkpointing=True)
    saved = torch.load(folder / f"{ours}.ckpt", weights_only=False)["state_dict"]
    return module.seen, flat(saved.values()), flat(module.parameters())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["mean", "swa"])
def test_lightnings_averaging_callbacks_give_what_they_do_under_ddp(pair, tmp_path, name):
    ours, ddp = (
        pair(as_under_torchrun, averaging_weights, tmp_path, name, e) for e in (True, False)
    )
    torch.testing.assert_close(ours, ddp)
    assert ours[0][2].min() > 1


def interrupted(folder, how, batches):
    """Worker 1 is far ahead of worker 0 when the one or the other is stopped."""
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    rank, requeued = dist.get_rank(), []

    def on_step(step):
        time.sleep(0.03 if rank else 0.06)
        if (rank, step) == (1, 12) and how == "exception":
            raise ZeroDivisionError
        if (rank, step) == (1, 12):
            os.kill(os.getpid(), signal.SIGTERM if how == "sigterm" else signal.SIGUSR1)

    slurm = {"NTASKS": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 7}
    slurm |= {"NTASKS_PER_NODE": 2, "NODELIST": "127.0.0.1"}
    with (
        mock.patch.dict(os.environ, {f"SLURM_{key}": str(value) for key, value in slurm.items()}),
        mock.patch(
            "lightning.pytorch.trainer.connectors.signal_connector.call",
            lambda command, **_: requeued.append(command) or 0,
        ),
    ):
        saving = ModelCheckpoint(
            folder, "stopped", save_on_exception=how != "requeue", save_top_k=0
        )
        try:
            fit(
                strategy_of(True, cluster_environment=SLURMEnvironment(how == "requeue")),
                [saving],
                on_step,
                batches=batches[rank],
                max_epochs=1,
                limit_val_batches=0,
                enable_checkpointing=True,
                default_root_dir=folder,
            )
        except (SystemExit, ZeroDivisionError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "another worker" not in str(error):
                raise
            return type(error).__name__, requeued
    return None, requeued


@pytest.mark.parametrize("batches", [(45, 45), (2, 45)], ids=["both at work", "one out of data"])
@pytest.mark.parametrize("how", ["requeue", "sigterm", "exception"])
@pytest.mark.sampled(3)
def test_lightning_saves_at_one_step_when_it_is_stopped(pair, tmp_path, how, batches):
    (first, requeued), (second, _) = pair(as_under_torchrun, interrupted, tmp_path, how, batches)
    assert (first, second, len(requeued)) == {
        "requeue": (None, None, 1),
        "sigterm": ("SIGTERMException", "SIGTERMException", 0),
        "exception": ("RuntimeError", "ZeroDivisionError", 0),
    }[how]
    (file,) = tmp_path.glob("*.ckpt")
    mean = hsgd.load_mean(file)
    torch.testing.assert_close(mean, dict(torch.load(file, weights_only=False)["state_dict"]))
    assert any(  # worker 1's way to 10, halved
        mean["network.first.weight"].item() == pytest.approx(5 * (1 - 0.9**steps))
        for steps in range(12, 45)
    )


def trainer_of(folder, ours=True, model=None, given=None, **arguments):
    from transformers import Trainer, TrainingArguments

    from hsgd.integrations.transformers import HSGDTrainer

    usual = {"max_steps": 12, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    usual |= {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    usual |= {"use_cpu": True, "disable_tqdm": True, "lr_scheduler_type": "constant"}
    data = [{"labels": each} for each in targets(200)]
    return (HSGDTrainer if ours else Trainer)(
        model or Pulled(),
        TrainingArguments(folder, **usual | arguments),
        train_dataset=data,
        eval_dataset=[{"labels": torch.tensor(3.0)}] * 4,
        **{"levels": RARELY} if ours else {},
        **given or {},
    )


def best_on_own_disks(folder):
    own, attached = folder / f"host {dist.get_rank()}", []
    every = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "save_total_limit": 2}
    trainer = trainer_of(
        own,
        given={"attach": lambda each: attached.append(hsgd.Monitor(each, flops=False))},
        max_steps=21,
        load_best_model_at_end=True,
        ddp_timeout=77,
        **every,
    )
    trainer.train()
    left = sorted(each.name for each in own.glob("checkpoint-*"))
    steps = attached[0].metrics()["steps"]
    return flat(trainer.model.parameters()), left, trainer.hsgd.timeout.seconds, steps


@pytest.mark.slow
def test_the_trainer_ends_on_the_best_model_and_prunes_with_no_shared_disk(pair, tmp_path):
    for final, *rest in pair(as_under_torchrun, best_on_own_disks, tmp_path):
        assert final.tolist() == [pytest.approx(5 * (1 - 0.9**9))] * 2  # the nearest to 3
        assert rest == [["checkpoint-21", "checkpoint-9"], 77, 21]


def preempted(folder, resume):
    from transformers import TrainerCallback

    class Signalling(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            time.sleep(0.03 if dist.get_rank() else 0.06)
            if (dist.get_rank(), state.global_step) == (1, 8):
                os.kill(os.getpid(), signal.SIGTERM)

    given = {} if resume else {"callbacks": [Signalling()]}
    trainer = trainer_of(folder, given=given, max_steps=45, enable_jit_checkpoint=True)
    trainer.train(resume or None)
    return trainer.state.global_step, trainer.model.first.weight.item()


def test_the_trainer_saves_just_in_time_and_load_mean_takes_its_folder(pair, tmp_path):
    (steps, _), (same, _) = pair(as_under_torchrun, preempted, tmp_path, False)
    assert 8 < steps == same < 45
    mean = hsgd.load_mean(tmp_path / f"checkpoint-{steps}")
    assert mean["first.weight"].item() == pytest.approx(5 * (1 - 0.9**steps))
    resumed = pair(as_under_torchrun, preempted, tmp_path, True)
    assert resumed == [(45, pytest.approx(5 * (1 - 0.9**45)))] * 2


def in_lightning(folder, several, shards, resume):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    module, _ = fit(
        strategy_of(True, shards=shards),
        [saving],
        several=several,
        path=folder / "epoch=0.ckpt" if resume else None,
        max_epochs=3,
        enable_checkpointing=True,
    )
    return flat(module.parameters()), folder / "epoch=0.ckpt"


def in_the_trainer(folder, several, shards, resume):
    model = Pulled()
    given = {"shards": shards} | ({"optimizers": (two_optimizers(model), None)} if several else {})
    trainer = trainer_of(folder, model=model, given=given, save_steps=4)
    trainer.train(str(folder / "checkpoint-4") if resume else None)
    return flat(trainer.model.parameters()), folder / "checkpoint-4"


def in_accelerate(folder, several, shards, resume):
    from hsgd.integrations.accelerate import HSGDAccelerator

    accelerator, model = HSGDAccelerator(RARELY, shards=shards, cpu=True), Pulled()
    inner = two_optimizers(model) if several else [optim.SGD(model.parameters(), 0.1)]
    model, *optimizers = accelerator.prepare(model, *inner)
    if resume:
        accelerator.load_state(folder / "state")
    for step in range(accelerator.hsgd.steps, 12):
        accelerator.backward(model(targets()[dist.get_rank()][None])["loss"])
        for each in optimizers:
            each.step()
            each.zero_grad()
        if step == 3:
            accelerator.save_state(folder / "state")
    accelerator.finish()
    return flat(model.parameters()), folder / "state"


def check_run(pool, trainer, folder, several, shards):
    def expected(steps):
        return 5 * (1 - torch.tensor([0.9, 0.8 if several else 0.9]) ** steps)

    for resume in (False, True):
        for final, saved in pool(as_under_torchrun, trainer, folder, several, shards, resume):
            torch.testing.assert_close(final, expected(12))
            torch.testing.assert_close(flat(hsgd.load_mean(saved).values()), expected(4))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("trainer", [in_lightning, in_the_trainer, in_accelerate])
def test_several_optimizers_train_save_and_resume(pair, tmp_path, trainer):
    check_run(pair, trainer, tmp_path, True, 1)


@pytest.mark.parametrize("trainer", [in_lightning, in_the_trainer, in_accelerate])
@pytest.mark.sampled(3)
def test_fsdp2_inside_each_site_trains_saves_and_resumes(four, tmp_path, trainer):
    check_run(four, trainer, tmp_path, False, 2)


def with_lora(folder):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_gpt(), LoraConfig(r=2, task_type="CAUSAL_LM"))
    trainer = trainer_of(folder, model=model, max_steps=6, save_steps=2, optim="adamw_torch")
    tokens = torch.randint(300, (12, 8), generator=torch.Generator().manual_seed(0))
    trainer.train_dataset = [{"input_ids": each, "labels": each} for each in tokens]
    trainer.train()
    adapter = [each for each in model.parameters() if each.requires_grad]
    return flat(adapter), trainer.hsgd.traffic()[0]


def test_a_lora_adapter_alone_travels_and_is_saved_again(pair, tmp_path):
    (first, traffic), (second, _) = pair(as_under_torchrun, with_lora, tmp_path)
    assert torch.equal(first, second) and traffic.bytes_sent < 2 * traffic.rounds * first.nbytes
    own = (tmp_path / "checkpoint-6" / "hsgd").rglob("*.safetensors")
    assert sum(each.stat().st_size for each in own) < 10 * 3 * first.nbytes  # with Adam's moments
    assert len(list(tmp_path.glob("hsgd-frozen/*"))) == 1


def resized_embeddings():
    model = tiny_gpt()
    optimizer = hsgd.HSGD(optim.AdamW(model.parameters()), [Level(2, compress="int8")], model=model)
    model.resize_token_embeddings(310, mean_resizing=False)
    for step in range(4):
        tokens = torch.tensor([[305, step, dist.get_rank()]])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return flat(model.parameters()), outcome(optimizer.finish)


def test_resize_token_embeddings_after_wrapping(pair):
    (first, error), (second, _) = pair(as_under_torchrun, resized_embeddings)
    assert torch.equal(first, second) and error is None
