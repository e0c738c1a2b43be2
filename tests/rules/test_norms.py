"""The compiled 1-norm, by which the automatic mode notices edits of a large model."""

import numpy as np
import pytest
import torch
from torch import nn

import hsgd
from hsgd.rules import kernels


def test_it_equals_numpys_for_any_size_and_layout():
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (0, 1, 63, 256, 257, 70_001)]
    tensors[2:2] = torch.randn(9, 70).T, torch.randn(300).double(), torch.randn(5).bfloat16()
    expected = [np.abs(each.double().numpy()).sum() for each in tensors]
    assert [each.item() for each in kernels.one_norms(tensors)] == pytest.approx(expected, 1e-6)


@pytest.mark.slow
def test_a_small_edit_of_a_very_large_tensor_is_noticed(tmp_path):
    """A sum in float32 stops growing at 2**24 times its terms, and is then blind to the rest."""
    model = nn.ParameterList([torch.ones(2**24 + 2**12), torch.ones(2)])
    inner = torch.optim.SGD([model[1]], 0.1)
    inner.add_param_group({"params": [model[0]]})
    optimizer = hsgd.HSGD(inner, "auto", model=model, sites=hsgd.Sites(tmp_path, "a", quorum=1))
    edits = optimizer.run.context.intent.edits
    edits.after_step()
    edits.before_step()
    assert edits.take() == []
    edits.after_step()
    model[0].data[-64:] = 0
    edits.before_step()
    assert edits.take() == [1]
    optimizer.close()
