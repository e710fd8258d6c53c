"""Trains an MLP on the handwritten digits across MPI ranks: mpiexec -n 2 python examples/distributed.py

Rank 0 writes a checkpoint after each epoch, and a second run goes on from it. Without mpiexec it is one rank.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastops as fo
from fastops.distributed import DataParallel

BATCH = 64  # of all ranks together

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20, help="train until this epoch")
parser.add_argument(
    "--checkpoint", type=Path, default=Path("results/distributed.safetensors"), help="a file that all ranks can read"
)
arguments = parser.parse_args()

images, labels = load_digits(return_X_y=True)
x, held_x, y, held_y = train_test_split(images / 8 - 1, labels, test_size=0.25, stratify=labels, random_state=0)

fo.seed(0)
model = fo.Sequential(fo.FC(64, 128), fo.Softplus(), fo.Dropout(0.1), fo.FC(128, 10))
optimizer = fo.Adam(model.parameters(), lr=5e-3)
group = DataParallel(model)

# Rank 0 decides, so that a rank that cannot see the file fails rather than starting afresh.
resuming = group.comm.bcast(arguments.checkpoint.exists())
done = fo.load(arguments.checkpoint, model, optimizer)["epoch"] if resuming else 0
if group.rank == 0:
    print(f"ranks: {group.size}, threads each: {fo.get_num_threads()}" + f"; resuming after epoch {done}" * resuming)
    arguments.checkpoint.parent.mkdir(parents=True, exist_ok=True)

for epoch in range(done + 1, arguments.epochs + 1):
    model.train()
    order = np.random.default_rng(epoch).permutation(len(x))  # the same on every rank
    for batch in np.split(order, range(BATCH, len(x), BATCH)):
        rows = batch[group.rank :: group.size]
        _, grad = fo.cross_entropy(model(x[rows]), y[rows])
        model.backward(grad, need_dx=False)
        group.average_gradients(len(rows))
        optimizer.step()
    if group.rank == 0:
        fo.save(arguments.checkpoint, model, optimizer, extra={"epoch": epoch})
        print(f"epoch {epoch}: held-out accuracy {(model.eval()(held_x).argmax(1) == held_y).mean():.1%}", flush=True)
