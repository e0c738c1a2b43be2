"""H-SGD in Lightning: only `strategy=` is new. Run: python lightning_strategy.py"""

import lightning
import torch

from hsgd import Level
from hsgd.integrations.lightning import HSGDStrategy


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(-1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.05)


if __name__ == "__main__":
    model, inputs = Regression(), torch.randn(4096, 8)
    trainer = lightning.Trainer(
        strategy=HSGDStrategy([Level(5, groups="host"), Level(50)]),
        devices=2,
        max_steps=130,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(list(inputs), batch_size=32))  # type: ignore[arg-type]
    if trainer.is_global_zero:
        print(f"steps {trainer.global_step}, error {model.training_step(inputs).item():.4f}")
