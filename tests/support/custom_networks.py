"""Source code of custom networks, and the command that trains them."""

import textwrap
from pathlib import Path

QUICK_TRAINING_FLAGS = "--set", "epochs=2", "--set", "steps=6", "--set", "unfamiliar_share=0", "--set", "window_s=0.5"
CUSTOM_NETWORKS = {
    "recurrent": {
        "init": "self.gru = nn.GRU(bands, 8, 2, batch_first=True, dropout=0.3, bidirectional=True); "
        "self.lstm = nn.LSTM(16, 8, batch_first=True); self.head = nn.Linear(8, classes)",
        "forward": "return self.head(self.lstm(self.gru(x.squeeze(1))[0])[1][0][-1])",
    },
    "attention": {
        "init": "self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 4, 16, batch_first=True), 1); "
        "self.attention = nn.MultiheadAttention(8, 2, batch_first=True); "
        "self.projection = nn.Sequential(nn.Linear(bands, 8), nn.RMSNorm(8))",
        "forward": "x = self.encoder(self.projection(x[:, 0])); return self.attention(x, x, x)[0].mean(1)[:, :5]",
    },
    # Common idioms that need special handling: torch's dropout, a lazy layer, an unused layer and `view`.
    "convolutional": {
        "init": "self.trunk = nn.Sequential(nn.Conv2d(channels, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU(), "
        "nn.Dropout(0.2)); self.head = nn.LazyLinear(classes); self.unused = nn.Conv1d(1, 1, 1)",
        "forward": "x = self.trunk(x); return self.head(x.view(x.size(0), -1))",
    },
}
"""Keyword arguments for `write_network`."""


def write_network(
    init="self.head = nn.Linear(bands, classes)",
    forward="return self.head(x.mean((1, 2)))",
    path="custom.py",
    preamble="",
):
    """Write a module that defines the class `Net`. `init`, `forward` and `preamble` are one line of code each."""
    code = f"""\
        import torch; from torch import nn
        {preamble}
        class Net(nn.Module):
            def __init__(self, channels, frames, bands, classes):
                super().__init__()
                {init}
            def forward(self, x):
                {forward}
        """
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(code))


def build_train_command(store, dataset, *flags, network="custom.py:Net"):
    """Return the arguments of a short `train` run for the custom `network`."""
    return (
        "train",
        store,
        "--labels",
        dataset,
        "--recipe",
        "compact",
        "--set",
        f"network={network}",
        *QUICK_TRAINING_FLAGS,
        *flags,
    )
