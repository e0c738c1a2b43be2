"""Hierarchical local SGD for PyTorch."""

from hsgd import dchag
from hsgd.divergence.split import Divergence
from hsgd.divergence.tracker import DivergenceTracker
from hsgd.errors import MismatchError, SyncError
from hsgd.hierarchy import Group, Hierarchy
from hsgd.level import Level
from hsgd.optimizer import HSGD, LevelTraffic
from hsgd.simulator.simulator import Simulator
from hsgd.transport.options import TransportOptions

__version__ = "0.1.0"

__all__ = [
    "HSGD",
    "Divergence",
    "DivergenceTracker",
    "Group",
    "Hierarchy",
    "Level",
    "LevelTraffic",
    "MismatchError",
    "Simulator",
    "SyncError",
    "TransportOptions",
    "dchag",
]
