"""Sites that log known figures, and their store as an outsider opens it."""

import hsgd
from hsgd.run import metrics
from hsgd.sites.reading import open_run
from hsgd.telemetry.rounds import Row
from tests.sites.bowls import Site


class LoggingSite(Site):
    def __init__(self, store, name, directory=None, **options):
        super().__init__(store, name, **options)
        self.monitor = hsgd.Monitor(self.optimizer, directory, divergence_every=None, flops=False)

    def train(self, steps, loss, **more):
        """Log ``loss(step)`` after each step, as the documented loop does."""
        for _ in range(steps):
            self.push(1)
            self.monitor.log(loss=loss(self.steps), **more)

    def end(self, steps=0, loss=float, **more):
        self.train(steps, loss, **more)
        self.optimizer.finish()


def entries(store):
    return metrics.metrics(*open_run(store))


def row(round_, loss=1.0, share=1.0, steps=None, **more):
    """One round of 10 steps, a second after the last."""
    steps = 10 * round_ if steps is None else steps
    fields = {"start_steps": steps - 10, "run_steps": steps, "time": 1e9 + round_, "steps": 10}
    fields |= {"share": share, "values": {"loss": (loss, share or 1.0)}}
    return Row(round=round_, first_round=round_, **fields | more)
