"""The reference workload: a vision transformer for images with many channels."""

from hsgd.dchag.aggregator import ChannelAggregator
from hsgd.dchag.baseline import BaselineAggregator
from hsgd.dchag.models import Classifier
from hsgd.dchag.vit import Transformer

__all__ = ["BaselineAggregator", "ChannelAggregator", "Classifier", "Transformer"]
