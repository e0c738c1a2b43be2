"""Follow a run of lora_two_sites.py from another machine, and export its best adapter. Run:

    python evaluator.py STORE OUT [MODEL]

Start it at any time after the run's first site. It logs a held-out loss to the run, for
`hsgd report` to show, and ends with the run. No site waits for it: it skips the rounds that end
while it evaluates. OUT is in Hugging Face's format, for `peft.AutoPeftModelForCausalLM`.
"""

import math
import sys

import torch
from lora_two_sites import texts, with_lora

import hsgd


@torch.no_grad()
def evaluate(store: str, out: str, name: str) -> None:
    run = hsgd.Run(store)
    model, held_out, best = with_lora(name).eval(), texts(name)[:16], math.inf
    for round, weights in run.follow():
        model.load_state_dict(weights)
        loss = model(held_out, labels=held_out).loss.item()
        run.log(round, held_out_loss=loss)
        if is_best := loss < best:
            best = loss
            model.save_pretrained(out)
        print(f"round {round}: held-out loss {loss:.4f}" + f". Wrote {out}" * is_best, flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    name = sys.argv[3] if len(sys.argv) > 3 else "distilbert/distilgpt2"
    evaluate(sys.argv[1], sys.argv[2], name)
