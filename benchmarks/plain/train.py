"""train.py STORE NETWORK WINDOW_FRAMES [EPOCHS]: train in a plain PyTorch loop, by default for one epoch."""

import sys
from pathlib import Path

import networks
import numpy as np
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, TensorDataset

store = Path(sys.argv[1])
window_frames = int(sys.argv[3])
rows = pq.ParquetFile(store / "index.parquet").read().to_pylist()
shards = {name: np.load(store / name) for name in {row["shard"] for row in rows}}
clips = [shards[row["shard"]][row["key"]][0] for row in rows]
windows = np.concatenate(
    [clip[: len(clip) // window_frames * window_frames].reshape(-1, 1, window_frames, clip.shape[1]) for clip in clips]
)
windows = torch.from_numpy(windows)
windows = (windows - windows.mean((0, 2), keepdim=True)) / windows.std((0, 2), keepdim=True)

device = "cuda" if torch.cuda.is_available() else "cpu"
network = getattr(networks, f"build_{sys.argv[2]}")().to(device)
optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum=0.9, nesterov=True)
batches = DataLoader(TensorDataset(windows, torch.arange(len(windows)) % 15), 128, shuffle=True)
for _ in range(int(sys.argv[4]) if len(sys.argv) > 4 else 1):
    for inputs, labels in batches:
        loss = torch.nn.functional.cross_entropy(network(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
