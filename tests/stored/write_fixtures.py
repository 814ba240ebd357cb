"""Writes the fixtures of a release: `PYTHONPATH=RELEASE/src:tests python -m stored.write_fixtures COMMIT`.

Fixtures of earlier releases are never written again.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import torch
from stored.models import Exported, Model, nearest

import opwright as ow

folder = Path(__file__).with_name("fixtures") / sys.argv[1]
folder.mkdir()
torch.manual_seed(0)

model, x = Model(), torch.randn(5, 16)
model(x).sum().backward()
model.zero_grad()
torch.save(model, folder / "model.pt")
(folder / "method.pickle").write_bytes(pickle.dumps(model.snake.forward))

sizes = {0: torch.export.Dim.DYNAMIC}
exported = torch.export.export(Exported(), (x, torch.tensor([0, 3, 3])), dynamic_shapes=(sizes, sizes))
for node in exported.graph.nodes:
    node.meta.pop("stack_trace", None)  # it holds paths
torch.export.save(exported, folder / "graph.pt2")

tuning = folder / "tuning.json"
os.environ.update(OPWRIGHT_TUNE="1", OPWRIGHT_TUNE_SECONDS="0", OPWRIGHT_TUNING_FILE=str(tuning))
ow.op(nearest)(*(torch.randn(count, 8, requires_grad=True) for count in (3000, 2000)))
ow.op(torch.sin)(torch.randn(5000))
content = json.loads(tuning.read_text())
for by_sizes in content["kernels"].values():
    for choices in by_sizes.values():
        choices["unroll0"] = 3  # no strategy's default, so that its use can be seen
tuning.write_text(json.dumps(content, indent=1) + "\n")
Path(f"{tuning}.lock").unlink(missing_ok=True)
