"""ChannelAggregator in front of torch's own transformer, with the channels split over the ranks.

Run: torchrun --standalone --nproc-per-node 4 own_transformer.py
"""

import torch
import torch.distributed as dist
from torch import nn

from hsgd.dchag import ChannelAggregator, parameter_groups

dist.init_process_group()
torch.manual_seed(0)  # the same weights, batches and dropout on all ranks

aggregator = ChannelAggregator(30, 4, dim=32, heads=4, partitions=4, process_group=dist.group.WORLD)
layer = nn.TransformerEncoderLayer(32, 4, dim_feedforward=64, batch_first=True)
model = nn.Sequential(aggregator, nn.TransformerEncoder(layer, num_layers=2), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(parameter_groups(model), lr=1e-3)

steps = 130
for _ in range(steps):
    brightness = torch.randn(16, 1, 1)
    images = brightness.unsqueeze(1) + torch.randn(16, 30, 8, 8)
    optimizer.zero_grad()
    prediction = model(images[:, aggregator.local_channels]).mean(1, keepdim=True)
    loss = nn.functional.mse_loss(prediction, brightness)
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"steps {steps}, error {loss.item():.4f}")
dist.destroy_process_group()
