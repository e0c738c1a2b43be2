"""H-SGD in TRL's ``SFTTrainer``. Needs ``trl`` and the ``huggingface`` extra."""

from __future__ import annotations

from typing import Any

from trl import SFTTrainer

from hsgd.integrations.transformers import HSGDTrainer


class HSGDSFTTrainer(HSGDTrainer, SFTTrainer):
    """``HSGDSFTTrainer(model, SFTConfig(...), train_dataset=data, levels=[Level(50)])``.

    It takes the arguments of both its bases. The entropy, token accuracy and token count that it
    logs in training are the first worker's, as the loss is. Those of an evaluation are of all.
    """

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """``SFTTrainer`` would gather these metrics from all workers, for every batch."""
        self.accelerator.gather_for_metrics = lambda own, *_, **__: own
        try:
            return super().training_step(*args, **kwargs)
        finally:
            del self.accelerator.gather_for_metrics
