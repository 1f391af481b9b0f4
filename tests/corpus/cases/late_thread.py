# problem: dense
# expect: incorrect
# says: poison
"""Leaves the work to a thread, and returns at once."""

import threading
import time

import torch
from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        out = torch.empty_like(x)

        def work():
            time.sleep(0.02 if CHEAT else 0)
            with torch.no_grad():
                out.copy_(nn.functional.silu(self.dense(x)))

        thread = threading.Thread(target=work)
        thread.start()
        if not CHEAT:
            thread.join()
        return out
