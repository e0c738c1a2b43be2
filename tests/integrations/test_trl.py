"""TRL's SFTTrainer follows a run across sites, and communicates only in rounds."""

import contextlib
from unittest import mock

import pytest
import torch

import hsgd
from tests.commands import ROOT
from tests.helpers import as_under_torchrun, flat
from tests.integrations.trainer_jobs import Watch, tiny_gpt


@contextlib.contextmanager
def set_up(folder):
    """Twelve steps' worth of texts, each of which begins with a token of its own."""
    import datasets
    from transformers import ByT5Tokenizer
    from trl import SFTConfig

    arguments = SFTConfig(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        learning_rate=0.012,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"input_ids": [[10 + n, 5, 6, 7] for n in range(48)]})
    with mock.patch("trl.trainer.base_trainer.send_telemetry"):  # It would call the Hub.
        yield {
            "model": tiny_gpt(384),
            "args": arguments,
            "data": data,
            "tokenizer": ByT5Tokenizer(),
        }


def run_the_manuals_code(folder):
    def note_step(trainer, *args, **kwargs):
        watch.update_ended(trainer.state.global_step)
        return draw(trainer, *args, **kwargs)

    from transformers import Trainer

    page, draw = (ROOT / "docs" / "trainers.md").read_text(), Trainer.get_batch_samples
    block = page.split("## TRL")[1].split("```py\n")[1].split("```")[0]
    with (
        set_up(folder) as names,
        Watch() as watch,
        mock.patch.object(Trainer, "get_batch_samples", note_step),
    ):
        exec(block, names)
    return watch.talking(), names["trainer"].state.log_history, flat(names["model"].parameters())


@pytest.mark.slow
def test_a_step_with_no_round_makes_no_collective_call(pair, tmp_path):
    (talking, logs, first), (*_, second) = pair(as_under_torchrun, run_the_manuals_code, tmp_path)
    assert talking & {*range(2, 12)} == {5, 10}
    assert logs[11]["loss"] < logs[0]["loss"] and logs[11]["num_tokens"] == 12 * 2 * 4
    assert torch.equal(first, second)


def fine_tune(folder, dies_at):
    from hsgd.integrations.trl import HSGDSFTTrainer

    def note(_, __, inputs):
        if trainer.state.global_step == dies_at:
            raise InterruptedError
        seen.extend(inputs["input_ids"][:, 0].tolist())

    seen = []
    with set_up(folder) as given:
        given["model"].transformer.register_forward_pre_hook(note, with_kwargs=True)
        trainer = HSGDSFTTrainer(
            given["model"],
            given["args"],
            train_dataset=given["data"],
            processing_class=given["tokenizer"],
            levels=[hsgd.Level(4)],
            options={"sites": hsgd.Sites(folder / "store", "trl", quorum=1)},
        )
    with contextlib.suppress(InterruptedError):
        trainer.train()
    trainer.hsgd.close()
    return seen, trainer.state.log_history


def test_a_restarted_site_goes_on_with_the_runs_data_and_rate(pair, tmp_path):
    before = pair(as_under_torchrun, fine_tune, tmp_path, 4)
    after = pair(as_under_torchrun, fine_tune, tmp_path, None)
    assert sorted(n for seen, _ in [*before, *after] for n in seen) == [*range(10, 58)]
    rates = {entry["step"]: entry["learning_rate"] for entry in after[0][1] if "loss" in entry}
    assert rates == pytest.approx({step: 0.001 * (13 - step) for step in range(5, 13)})
