"""A message-passing network learns a property of made-up molecules, in batches whose sizes never repeat.

A batch is one graph with all its molecules' atoms and bonds, so nothing is padded. The property is the number of
nitrogen atoms that lie two bonds from an oxygen atom, which no count of atoms or of bonds gives.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import trange

import fastops as fo
import fastops.functional as F

ELEMENTS, NITROGEN, OXYGEN = 4, 1, 2
WIDTH, ROUNDS, BATCH, PEAK_LR = 64, 3, 32, 3e-3


class Molecule(NamedTuple):
    elements: np.ndarray  # (atoms,)
    senders: np.ndarray  # each bond in both directions, sorted by the atom that receives
    degrees: np.ndarray  # (atoms,)
    target: float


def molecule(rng: np.random.Generator) -> Molecule:
    """A random tree of 8 to 40 atoms, with up to three more bonds that close rings."""
    atoms = int(rng.integers(8, 41))
    bonds = np.zeros((atoms, atoms), bool)
    later = np.arange(1, atoms)
    bonds[later, rng.integers(np.maximum(later - 3, 0), later)] = True
    bonds[tuple(rng.integers(0, atoms, (2, 3)))] = True
    bonds = (bonds | bonds.T) & ~np.eye(atoms, dtype=bool)
    elements = rng.choice(ELEMENTS, atoms, p=[0.5, 0.2, 0.2, 0.1])
    near_oxygen = (bonds @ bonds & ~bonds)[:, elements == OXYGEN].any(1)
    return Molecule(elements, np.nonzero(bonds)[1], bonds.sum(1), float((near_oxygen & (elements == NITROGEN)).sum()))


def batch_of(molecules: Sequence[Molecule]) -> tuple[np.ndarray, ...]:
    """The elements, the senders, the offsets of each atom's bonds and of each molecule's atoms, and the targets."""
    elements, senders, degrees, targets = zip(*molecules)
    atoms = np.cumsum([0, *map(len, elements)])
    joined = np.concatenate([own + first for own, first in zip(senders, atoms)])
    bonds = np.concatenate([[0], np.concatenate(degrees).cumsum()])
    return np.concatenate(elements), joined, bonds, atoms, np.array(targets, np.float32)


class Network(fo.Module):
    def __init__(self) -> None:
        super().__init__()
        self.elements = fo.Embedding(ELEMENTS, WIDTH)
        self.messages = [fo.FC(WIDTH, WIDTH) for _ in range(ROUNDS)]
        self.updates = [fo.FC(2 * WIDTH, WIDTH) for _ in range(ROUNDS)]
        self.hidden, self.out = fo.FC(WIDTH, WIDTH), fo.FC(WIDTH, 1)

    def forward(self, elements: Any, senders: Any, bonds: Any, atoms: Any) -> Any:
        h = self.elements(elements)
        for message, update in zip(self.messages, self.updates):
            received = F.sequence_pool(F.relu(message(h))[senders], bonds, "sum")
            h = h + F.relu(update(np.concatenate([h, received], 1)))
        return self.out(F.sequence_pool(F.relu(self.hidden(h)), atoms, "sum"))[:, 0] / 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    fo.seed(arguments.seed)
    model, rng = Network(), np.random.default_rng(arguments.seed)
    training, held_out = [molecule(rng) for _ in range(5000)], [molecule(rng) for _ in range(500)]

    optimizer = fo.Adam(model.parameters(), fo.schedules.linear(PEAK_LR, arguments.steps, warmup=arguments.steps // 20))
    step = fo.train_step(lambda *batch: F.mse_loss(model(*batch[:-1]), batch[-1]), optimizer)
    begin, sizes = time.perf_counter(), set()
    for _ in trange(arguments.steps, unit="step", mininterval=1):
        batch = batch_of([training[place] for place in rng.integers(0, len(training), BATCH)])
        step(*batch)
        sizes.add((len(batch[0]), len(batch[1])))
    print(f"{arguments.steps:,} steps on {len(sizes):,} sizes of batch took {time.perf_counter() - begin:.1f} s")

    *inputs, targets = batch_of(held_out)
    error, baseline = (np.abs(guess - targets).mean() for guess in (fo.freeze(model)(*inputs), np.median(targets)))
    print(f"held-out error {error:.2f} atoms; always guessing the median gives {baseline:.2f}")


if __name__ == "__main__":
    main()
