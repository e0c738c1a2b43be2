"""A model whose values a test sets by hand, for runs in which one child is bad."""

import torch
from torch import nn

BAD = 3e6
#: By worker. Their median is 33, and their mean 1,000,030.
ENDS = BAD + 24, 33.0, 33.0


class Dial(nn.Module):
    """A weight, a buffer with a mean, and two buffers that are copied from one child."""

    def __init__(self, size=3):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(2, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("is_high", torch.tensor(False))

    def forward(self, value):
        """One step of SGD at rate 1 on this loss takes the weight to ``value``, as the buffers."""
        self.variance.copy_(value)
        self.count.copy_(value)
        self.is_high.copy_(value > 1000)
        return (self.weight - value).square().sum() / 2


def turn_to(model, optimizer, value):
    optimizer.zero_grad()
    model(torch.tensor(value, dtype=torch.float64)).backward()
    optimizer.step()


def reading(model):
    """The weight, the variance, the count and the flag, of a model or its state dict."""
    state = model if isinstance(model, dict) else model.state_dict()
    tensors = [state[name] for name in ("weight", "variance", "count", "is_high")]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return tuple(each.unique().item() for each in whole)


def within_one(changes, shares):
    return shares @ changes.clamp(-1, 1)
