"""`exchange.py write FOLDER` on one system, and `exchange.py read FOLDER` on another with the same CPU."""

import sys
from pathlib import Path

import numpy as np
from helpers import assert_same_state, batches, small_cnn, train

import fastops as fo

action, folder = sys.argv[1], Path(sys.argv[2]) / "\xe9change \u4ea4\u6362"
model, data = small_cnn(width=32), batches(4)
optimizer, x = fo.Adam(model.parameters()), data[0][0]
FILES = "model.safetensors", "model.onnx", "int8.safetensors"

if action == "write":
    folder.mkdir(parents=True)
    train(model, optimizer, data)
    fo.save(folder / "checkpoint.safetensors", model, optimizer)
    for name, source in zip(FILES, [model, model, fo.freeze(model, precision="int8")]):
        fo.export(folder / name, source, x)

fo.load(folder / "checkpoint.safetensors", model, optimizer)
train(model, optimizer, data)
results = {**model.state_dict(), **{name: fo.freeze(fo.load_model(folder / name))(x) for name in FILES}}
if action == "write":
    np.savez(folder / "results.npz", **results)
else:
    assert_same_state(results, dict(np.load(folder / "results.npz")))
    print(f"{sys.platform}: the other system's checkpoint trains on, and its model files serve, to the same bits")
