"""Three engines for Hedgerow. Each is built from `sizes`, and maps a row of scaled inputs to scaled holdings."""

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """A residual MLP with `depth` blocks. `depth` is set in the configuration's `policy.options`."""

    def __init__(self, sizes, depth: int = 2) -> None:
        super().__init__()
        self.entry = nn.Linear(sizes.inputs, sizes.hidden_width)
        self.blocks = nn.ModuleList(nn.Linear(sizes.hidden_width, sizes.hidden_width) for _ in range(depth))
        self.exit = nn.Linear(sizes.hidden_width, sizes.instruments)

    def forward(self, row: Tensor) -> Tensor:
        hidden = self.entry(row)
        for block in self.blocks:
            hidden = hidden + nn.functional.silu(block(hidden))
        return self.exit(hidden)


class Recurrent(nn.Module):
    """An Elman RNN. If `policy.memory_cells` is set, `forward` also takes and returns the hidden state."""

    def __init__(self, sizes) -> None:
        super().__init__()
        self.cell = nn.Linear(sizes.inputs + sizes.memory_cells, sizes.memory_cells)
        self.exit = nn.Linear(sizes.memory_cells, sizes.instruments)

    def forward(self, row: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.cell(torch.cat([row, memory], 1)).tanh()
        return self.exit(memory), memory


class Normalised(nn.Module):
    """An MLP with batch normalization, which reduces across paths and so trains on the plain (unfused) path.

    Each call processes one date, and normalizing by that date's statistics would remove the information on the date.
    The running statistics are therefore used in training too.
    """

    def __init__(self, sizes) -> None:
        super().__init__()
        self.entry = nn.Linear(sizes.inputs, sizes.hidden_width)
        self.norm = nn.BatchNorm1d(sizes.hidden_width, momentum=0.01, affine=False)
        self.exit = nn.Sequential(nn.ReLU(), nn.Dropout(0.1), nn.Linear(sizes.hidden_width, sizes.instruments))

    def forward(self, row: Tensor) -> Tensor:
        hidden = self.entry(row)
        self.norm(hidden.detach())  # In training, this updates the running statistics.
        return self.exit((hidden - self.norm.running_mean) * (self.norm.running_var + self.norm.eps).rsqrt())
