"""What `hsgd train` can learn."""

from hsgd.cli.tasks.autoencode import MaskedAutoencoding
from hsgd.cli.tasks.base import Task
from hsgd.cli.tasks.classify import Classification
from hsgd.cli.tasks.forecast import Forecasting

TASKS: dict[str, type[Task]] = {
    "classify": Classification,
    "mae": MaskedAutoencoding,
    "forecast": Forecasting,
}
