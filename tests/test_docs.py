"""The examples in examples/, the README and docs/ run as written."""

import re
from unittest import mock

import pytest
import torch

from tests.commands import ON_LOOPBACK, ROOT, TORCHRUN, output_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_blocks(group, blocks, directory):
    """With the names that the docs take for granted."""
    torch.manual_seed(group.rank())
    names = {
        "model": torch.nn.Linear(8, 1),
        "loader": [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(6)],
        "directory": directory,
        "loss_fn": torch.nn.functional.mse_loss,
    }
    # These ranks have joined already.
    with mock.patch("torch.distributed.init_process_group"), mock.patch("hsgd.init_process_group"):
        for block in blocks:
            exec(block, names)
    return True


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_python_blocks_run_on_real_ranks(ranks, page, tmp_path):
    assert all(ranks(8, run_blocks, code_of(page), tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("script", ["minimal.py", "ddp_inside_groups.py", "own_transformer.py"])
def test_examples_train_under_torchrun(script):
    output = output_of(*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=4", ROOT / "examples" / script)
    steps, error = re.search(r"steps (\d+), error ([\d.]+)", output).groups()
    assert int(steps) == 130 and float(error) < 0.05
