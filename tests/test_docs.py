"""The examples in examples/, the README and docs/ run as written."""

import contextlib
import io
import re
import runpy
from unittest import mock

import pytest
import torch

from hsgd.launch import LocalWorkers
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_blocks(group, blocks, directory):
    """With the names that the docs take for granted."""
    torch.manual_seed(group.rank())
    names = {
        "model": torch.nn.Linear(8, 1),
        "loader": [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(6)],
        "data": torch.utils.data.TensorDataset(torch.ones(512, 8), torch.ones(512, 1)),
        "directory": directory,
        "loss_fn": torch.nn.functional.mse_loss,
    }
    # These ranks have joined already.
    with mock.patch("torch.distributed.init_process_group"), mock.patch("hsgd.init_process_group"):
        for block in blocks:
            exec(block, names)
    return True


@pytest.mark.sampled(2)
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_python_blocks_run_on_real_ranks(ranks, page, tmp_path):
    assert all(ranks(8, run_blocks, code_of(page), tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    targets += [f"{ROOT}/{each}" for each in re.findall(r"`(examples/\w+\.py)`", page.read_text())]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_example(script):
    output = io.StringIO()
    with (
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(output),
    ):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue()


@pytest.mark.slow
def test_examples_train_on_four_ranks():
    with LocalWorkers(4, import_once=True) as pool:
        for script in ("minimal.py", "ddp_inside_groups.py", "own_transformer.py"):
            output = pool.run(run_example, script, timeout=150)[0]
            steps, error = re.search(r"steps (\d+), error ([\d.]+)", output).groups()
            assert int(steps) == 130 and float(error) < 0.05, script


@pytest.mark.slow
def test_edges_help_federated_clients():
    alone, *with_edges = (
        float(e.split()[-1]) for e in run_example("client_edge_cloud.py").splitlines()
    )
    assert min(with_edges) > max(alone, 0.8)


@pytest.mark.parametrize("script", ["own_codec.py", "own_aggregate.py"])
def test_simulated_examples_train(script):
    assert float(run_example(script).split()[-1]) < 0.01
