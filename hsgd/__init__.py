"""Hierarchical local SGD for PyTorch."""

from hsgd import dchag
from hsgd.checkpoint.loading import load, load_mean
from hsgd.checkpoint.saving import Saving, save
from hsgd.checkpoint.stopping import StopSignal
from hsgd.comm.options import TransportOptions
from hsgd.comm.rendezvous import init_process_group
from hsgd.comm.traffic import LevelTraffic
from hsgd.divergence.split import Divergence
from hsgd.divergence.tracker import DivergenceTracker
from hsgd.engine.migration import register_pickled_names as _register_pickled_names
from hsgd.errors import CheckpointError, MismatchError, NoCheckpoint, RunEnded, SyncError
from hsgd.optimizer import HSGD
from hsgd.planning.auto import Auto
from hsgd.planning.batches import BalancedBatches
from hsgd.planning.grouping import balanced_groups, deal_shards
from hsgd.planning.network import Network, Tier
from hsgd.planning.planner import plan
from hsgd.planning.probe import probe_network
from hsgd.planning.quadratic_rule import QuadraticRule
from hsgd.planning.workload import Plan, Workload
from hsgd.power.pauses import Pauses
from hsgd.power.scheduling import PlannedHours, SiteForecast, plan_hours
from hsgd.power.timetable import Timetable
from hsgd.prediction.model import TrainedModel
from hsgd.run.run import Run
from hsgd.run.trained import load_model
from hsgd.sampling.batches import SharedBatches
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level
from hsgd.schedule.recipes import Codec, FlatSpectrum, TopK
from hsgd.simulator.simulator import Simulator
from hsgd.sites.settings import Sites
from hsgd.telemetry.monitor import Monitor

_register_pickled_names()

__version__ = "0.1.0"

__all__ = [
    "HSGD",
    "Auto",
    "BalancedBatches",
    "CheckpointError",
    "Codec",
    "Divergence",
    "DivergenceTracker",
    "FlatSpectrum",
    "Group",
    "Hierarchy",
    "Level",
    "LevelTraffic",
    "MismatchError",
    "Monitor",
    "Network",
    "NoCheckpoint",
    "Pauses",
    "Plan",
    "PlannedHours",
    "QuadraticRule",
    "Run",
    "RunEnded",
    "Saving",
    "SharedBatches",
    "Simulator",
    "SiteForecast",
    "Sites",
    "StopSignal",
    "SyncError",
    "Tier",
    "Timetable",
    "TopK",
    "TrainedModel",
    "TransportOptions",
    "Workload",
    "balanced_groups",
    "dchag",
    "deal_shards",
    "init_process_group",
    "load",
    "load_mean",
    "load_model",
    "plan",
    "plan_hours",
    "probe_network",
    "save",
]
