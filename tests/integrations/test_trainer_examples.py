"""The trainers' example scripts, and the code in their manual, run and train."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from tests.commands import ROOT, output_of
from tests.helpers import as_under_torchrun
from tests.integrations.trainer_jobs import Pulled, fit, targets, tiny_gpt


def run_script(script, *arguments):
    with (
        mock.patch("sys.argv", [script, *map(str, arguments)]),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue().split()


@pytest.mark.parametrize("script", ["hf_trainer.py", "hf_accelerate.py"])
def test_the_hugging_face_examples_train_a_tiny_model(pair, tmp_path, script):
    from transformers import ByT5Tokenizer

    for each in (tiny_gpt(384), ByT5Tokenizer()):
        each.save_pretrained(tmp_path / "tiny")
    said = pair(as_under_torchrun, run_script, script, tmp_path / "out", 22, tmp_path / "tiny")[0]
    assert float(said[-2]) < float(said[-4]) - 0.05
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.slow
def test_the_lora_example_survives_a_death_and_exports_its_adapter(tmp_path):
    from transformers import ByT5Tokenizer

    for each in (tiny_gpt(384), ByT5Tokenizer()):
        each.save_pretrained(tmp_path / "tiny")
    said = output_of(sys.executable, "examples/lora_two_sites.py", tmp_path, 200, tmp_path / "tiny")
    before, after = map(float, re.search(r"loss (\S+) before, (\S+) after", said).groups())
    assert after < before - 0.01 and (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_the_lightning_example_trains(pair):
    *_, steps, _, error = pair(as_under_torchrun, run_script, "lightning_strategy.py")[0]
    assert steps == "130," and float(error) < 0.05


def run_the_manuals_code(folder):
    import lightning
    from transformers import TrainingArguments

    page = (ROOT / "docs" / "trainers.md").read_text()
    blocks = [each.split("```")[0] for each in page.split("```py\n")[1:]]
    arguments = TrainingArguments(folder, max_steps=7, use_cpu=True, disable_tqdm=True)
    given = {"args": arguments, "data": [{"labels": each} for each in targets()], "torch": torch}
    steps = []
    for block in (each for each in blocks if "HSGDSFTTrainer" not in each):
        names = given | {"model": Pulled(), "lightning": lightning, "loader": DataLoader(targets())}
        if "HSGDStrategy" in block:
            names["model"] = fit("ddp", max_epochs=0)[0]
        with mock.patch("os.getcwd", lambda: str(folder)):  # where Lightning puts its files
            exec(block, names)
        holder = names.get("accelerator") or getattr(names["trainer"], "strategy", names["trainer"])
        steps.append(holder.hsgd.steps)
    return steps


def test_the_manuals_code_runs(pair, tmp_path):
    assert pair(as_under_torchrun, run_the_manuals_code, tmp_path) == [[40, 7, 40]] * 2
