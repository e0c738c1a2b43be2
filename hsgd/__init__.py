"""Hierarchical local SGD for PyTorch."""

from hsgd import dchag
from hsgd.checkpoint.loading import load, load_mean
from hsgd.checkpoint.saving import Saving, save
from hsgd.divergence.split import Divergence
from hsgd.divergence.tracker import DivergenceTracker
from hsgd.elastic import init_process_group
from hsgd.errors import CheckpointError, MismatchError, NoCheckpoint, SyncError
from hsgd.hierarchy import Group, Hierarchy
from hsgd.level import Level
from hsgd.optimizer import HSGD, LevelTraffic
from hsgd.simulator.simulator import Simulator
from hsgd.stopping import StopSignal
from hsgd.transport.options import TransportOptions

__version__ = "0.1.0"

__all__ = [
    "HSGD",
    "CheckpointError",
    "Divergence",
    "DivergenceTracker",
    "Group",
    "Hierarchy",
    "Level",
    "LevelTraffic",
    "MismatchError",
    "NoCheckpoint",
    "Saving",
    "Simulator",
    "StopSignal",
    "SyncError",
    "TransportOptions",
    "dchag",
    "init_process_group",
    "load",
    "load_mean",
    "save",
]
