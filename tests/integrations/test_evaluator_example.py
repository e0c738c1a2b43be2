"""examples/evaluator.py follows the LoRA example's run, logs to it and exports its best adapter."""

import re
import runpy
import sys

import pytest

import hsgd
from tests.commands import ROOT, started, wait_until
from tests.integrations.trainer_jobs import tiny_gpt


@pytest.mark.slow
def test_it_logs_each_followed_round_and_exports_the_best(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import ByT5Tokenizer

    tiny, store, out = (tmp_path / name for name in ("tiny", "store", "best"))
    for each in (tiny_gpt(384), ByT5Tokenizer()):
        each.save_pretrained(tiny)
    with started(sys.executable, "examples/lora_two_sites.py", tmp_path, 200, tiny) as sites:
        wait_until(lambda: any(store.glob("rounds/*")) or sites.poll(), 200)
        (run := hsgd.Run(store)).pause()  # So the evaluator cannot come too late.
        with started(sys.executable, "examples/evaluator.py", store, out, tiny) as evaluator:
            wait_until(lambda: out.exists() or evaluator.poll(), 200)
            run.resume()
            assert sites.communicate(timeout=200) and sites.returncode == 0
            said, errors = evaluator.communicate(timeout=100)
    assert evaluator.returncode == 0, errors
    losses = {
        int(at): float(loss) for at, loss in re.findall(r"round (\d+): .* loss (\d+\.\d+)", said)
    }
    assert max(losses) == run.status().round and losses[max(losses)] < losses[min(losses)] - 0.01
    logged = {entry["round"]: entry["evaluated"].get("held_out_loss") for entry in run.metrics()}
    assert {at: logged[at] for at in losses} == pytest.approx(losses, abs=1e-4)
    held_out = runpy.run_path(str(ROOT / "examples/lora_two_sites.py"))["texts"](str(tiny))[:16]
    exported = AutoPeftModelForCausalLM.from_pretrained(out).eval()
    loss = exported(held_out, labels=held_out).loss.item()
    assert loss == pytest.approx(min(losses.values()), abs=1e-4)
