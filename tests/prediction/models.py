"""Model files that no process has to train."""

from experiments.common.one_worker import task_from_flags
from hsgd.cli.final_model import export

SMALL = "--dim=8", "--heads=2", "--depth=1"


def untrained(folder, *flags):
    task = task_from_flags(*SMALL, f"--out={folder}", *flags)
    return task, export(task.flags, task, task.model.state_dict())
