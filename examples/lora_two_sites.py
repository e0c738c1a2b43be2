"""Fine-tune distilgpt2 with LoRA on two sites, kill one, and export the adapter. Run:

    python lora_two_sites.py FOLDER [STEPS [MODEL]]

Both sites are given all of the data. The Trainer deals it through `hsgd.SharedBatches`, and keeps
their cosine schedules at the run's step.

It needs peft and hsgd[huggingface,sites]. Here the sites are two processes, and the store a folder.
Between clusters, each runs `train` under its own torchrun, with a bucket's URL as the store.
"""

import logging
import multiprocessing
import sys
import time
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import hsgd
from hsgd.integrations.transformers import HSGDTrainer

SITES, PERIOD = ("oslo", "lima"), 5


def with_lora(name: str) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def texts(name: str) -> torch.Tensor:
    """Python's own help. The first 16 pieces are held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("".join(topics.values())[:200_000], verbose=False)["input_ids"]
    return torch.stack(torch.tensor(tokens).split(64)[:-1])


def train(site: str, folder: Path, steps: int, name: str, done: Any) -> None:
    logging.basicConfig(format=f"{site}: %(message)s")
    logging.getLogger("hsgd").setLevel(logging.INFO)
    torch.set_num_threads(max(torch.get_num_threads() // len(SITES), 1))

    class ForTheDemo(transformers.TrainerCallback):
        """It starts both sites together, and says when to kill one."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            done["joined"].wait(600)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if site == SITES[1] and state.global_step >= steps // 2:
                done["half"].set()

    sites = hsgd.Sites(folder / "store", site, quorum=1, grace=timedelta(seconds=5))
    arguments = transformers.TrainingArguments(
        str(folder / site),
        max_steps=steps,
        learning_rate=2e-3,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 10,
        per_device_train_batch_size=2,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = HSGDTrainer(
        with_lora(name),
        arguments,
        train_dataset=[{"input_ids": each, "labels": each} for each in texts(name)[16:]],
        callbacks=[ForTheDemo()],
        levels=[hsgd.Level(PERIOD, compress="int8")],
        options={"sites": sites},
    )
    trainer.train()


def main(folder: Path, steps: int, name: str) -> None:
    context = multiprocessing.get_context("spawn")
    done: dict[str, Any] = {"joined": context.Barrier(len(SITES)), "half": context.Event()}
    settings = folder, steps, name, done
    oslo, lima = (context.Process(target=train, args=(e, *settings), daemon=True) for e in SITES)
    oslo.start()
    lima.start()
    while lima.is_alive() and not done["half"].is_set():
        time.sleep(0.01)
    lima.kill()
    print("Killed lima. Oslo waits one grace for it, and trains on.", flush=True)
    oslo.join()
    if oslo.exitcode or not done["half"].is_set():
        sys.exit("a site has failed")

    model, held_out = with_lora(name).eval(), texts(name)[:16]
    before = model(held_out, labels=held_out).loss.item()
    model.load_state_dict(hsgd.load_mean(folder / "store"))  # from the store alone
    after = model(held_out, labels=held_out).loss.item()
    model.save_pretrained(folder / "adapter")
    print(f"held-out loss {before:.3f} before, {after:.3f} after. Wrote {folder / 'adapter'}")


if __name__ == "__main__":
    with torch.no_grad():
        main(
            Path(sys.argv[1]),
            int(sys.argv[2]) if len(sys.argv) > 2 else 60,
            sys.argv[3] if len(sys.argv) > 3 else "distilbert/distilgpt2",
        )
