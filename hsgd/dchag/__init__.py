"""D-CHAG, the reference workload: a model-parallel transformer for images with many channels."""

from hsgd.dchag.aggregator import ChannelAggregator
from hsgd.dchag.baseline import BaselineAggregator
from hsgd.dchag.head import ChannelHead
from hsgd.dchag.models import Classifier, Forecaster, MaskedAutoencoder, latitude_weights
from hsgd.dchag.parallel import (
    clip_grad_norm_,
    full_state_dict,
    fully_sharded,
    load_full_state_dict,
    parameter_groups,
    tensor_parallel,
)
from hsgd.dchag.vit import Transformer

__all__ = [
    "BaselineAggregator",
    "ChannelAggregator",
    "ChannelHead",
    "Classifier",
    "Forecaster",
    "MaskedAutoencoder",
    "Transformer",
    "clip_grad_norm_",
    "full_state_dict",
    "fully_sharded",
    "latitude_weights",
    "load_full_state_dict",
    "parameter_groups",
    "tensor_parallel",
]
