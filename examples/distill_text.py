"""MiniLM-L6 teaches a student of three layers to give the same vectors, with and without FSP matrices.

    python examples/distill_text.py my_texts.txt

The file has a text on each line. Without one, it takes the glosses of WordNet (Princeton University), from Debian's
wordnet-base. Both students learn from the same batches, and the one that agrees better with the teacher is saved.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from search import read_lines
from tqdm import tqdm

import fastops as fo
import fastops.functional as F
from fastops import text

WORDNET = Path("/usr/share/wordnet")
STUDENT_BLOCKS, FEWEST_TEXTS, MOST_HELD_OUT, NEIGHBOURS = 3, 200, 2000, 10
BATCH, LEARNING_RATE, FSP_WEIGHT, PARTS = 32, 4e-4, 10.0, 10_000


def read_texts(path: Path | None, encoding: str) -> list[str]:
    """Each once, so that none is both learnt and held out."""
    if path:
        lines = read_lines(path, encoding)
    elif WORDNET.exists():
        entries = [line for file in sorted(WORDNET.glob("data.*")) for line in read_lines(file, "ascii")]
        lines = [line.partition("|")[2] for line in entries if not line.startswith(" ")]  # those are its licence
    else:
        raise SystemExit("Name a text file, or install WordNet: sudo apt-get install wordnet-base")
    texts = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if len(texts) < FEWEST_TEXTS:
        raise SystemExit(f"{path} has {len(texts)} distinct lines; it needs at least {FEWEST_TEXTS}, one for each text")
    return texts


def as_map(rows: np.ndarray) -> np.ndarray:
    """A batch's (tokens, width) as one feature map, so its FSP matrices are means over all of its tokens."""
    return rows.T[None, :, :, None]


def training_step(teacher: text.TextModel, students: dict[str, text.TextModel], optimizer: fo.Adam) -> Callable:
    """A student's block stands for a stretch of the teacher's. An FSP matrix relates a stretch's input and output."""
    ends = [(len(teacher.blocks) * number) // STUDENT_BLOCKS for number in range(1, STUDENT_BLOCKS + 1)]
    teachers_taps = ["norm", *(f"blocks.{end - 1}" for end in ends)]
    students_taps = ["norm", *(f"blocks.{index}" for index in range(STUDENT_BLOCKS))]
    frozen = fo.freeze(teacher)

    def loss(*batch: np.ndarray) -> tuple[np.ndarray, ...]:
        target, taught = frozen(*batch, taps=teachers_taps)
        with_fsp, learnt = students["with FSP"](*batch, taps=students_taps)
        errors = [((y - target) ** 2).sum(1).mean() for y in (students["vectors alone"](*batch), with_fsp)]
        ours, theirs = [as_map(learnt[key]) for key in students_taps], [as_map(taught[key]) for key in teachers_taps]
        flow = sum(F.fsp_loss(ours[at : at + 2], theirs[at : at + 2]) for at in range(STUDENT_BLOCKS))
        return errors[0] + errors[1] + FSP_WEIGHT * flow, *errors

    return fo.train_step(loss, optimizer)


def batches(texts: list[str], epochs: int, rng: np.random.Generator) -> Iterator[list[str]]:
    for _ in range(epochs):
        for chosen in rng.permutation(len(texts))[: len(texts) // BATCH * BATCH].reshape(-1, BATCH):
            yield [texts[index] for index in chosen]


def train(teacher: text.TextModel, students: dict[str, text.TextModel], texts: list[str], arguments) -> int:
    """Until the time or the epochs are over. Returns the number of texts that it went through."""
    # The table of words stays the teacher's: a short run meets too few of them.
    trained = [p for each in students.values() for key, p in each.named_parameters() if key != "words.weight"]
    optimizer, schedule = fo.Adam(trained), fo.schedules.linear(LEARNING_RATE, PARTS, warmup=PARTS // 20)
    step, most = training_step(teacher, students, optimizer), len(texts) // BATCH * arguments.epochs
    begin, steps = time.perf_counter(), 0
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", mininterval=1) as bar:
        for batch in batches(texts, arguments.epochs, np.random.default_rng(arguments.seed)):
            done = max((time.perf_counter() - begin) / (60 * arguments.minutes), (steps + 0.5) / most)
            if done >= 1:
                break
            optimizer.lr = schedule(int(PARTS * done) + 1)  # it follows the clock, not the count of updates
            _, *errors = step(*teacher.tokenize(batch))
            steps += 1
            bar.set_postfix_str("squared errors " + " and ".join(f"{error:.3f}" for error in errors), refresh=False)
            bar.update(round(100 * done) - bar.n)
    return steps * BATCH


def embed_timed(model: text.TextModel, texts: list[str]) -> tuple[np.ndarray, float]:
    """Unit vectors, and texts a second once its plans are made."""
    (embed := text.freeze(model))(texts)
    begin = time.perf_counter()
    vectors = embed(texts)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), len(texts) / (time.perf_counter() - begin)


def nearest(vectors: np.ndarray) -> np.ndarray:
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return np.argsort(-similarities, axis=1)[:, :NEIGHBOURS]


def report(name: str, vectors: np.ndarray, rate: float, target: np.ndarray) -> float:
    cosine = (vectors * target).sum(1).mean()
    shared = (nearest(vectors)[:, :, None] == nearest(target)[:, None]).any(2).mean()
    print(f"{name:<22} cosine {cosine:.3f}, {shared:6.1%} of the teacher's neighbours, {rate:5.0f} texts/s", flush=True)
    return cosine


def distil(arguments: argparse.Namespace) -> None:
    texts, teacher = read_texts(arguments.file, arguments.encoding), text.load(arguments.teacher)
    if teacher.labels or len(teacher.blocks) <= STUDENT_BLOCKS:
        raise SystemExit(f"The teacher must give vectors, and have more than {STUDENT_BLOCKS} layers.")
    arguments.output.mkdir(parents=True, exist_ok=True)  # now, rather than fail at the end
    texts = [texts[index] for index in np.random.default_rng(arguments.seed).permutation(len(texts))]
    count = min(len(texts) // 10, MOST_HELD_OUT)
    held_out, texts = texts[:count], texts[count:]
    print(f"{len(texts):,} texts to learn from. On {count:,} others, with each one's {NEIGHBOURS} nearest neighbours:")
    target, rate = embed_timed(teacher, held_out)
    report("teacher", target, rate, target)

    # It starts from some of the teacher's blocks, and stays in eval mode: dropout would only blur what it copies.
    first = copy.deepcopy(teacher)
    first.blocks = [first.blocks[len(first.blocks) * index // STUDENT_BLOCKS] for index in range(STUDENT_BLOCKS)]
    report("student, untrained", *embed_timed(first, held_out), target)
    students = {"vectors alone": first, "with FSP": copy.deepcopy(first)}
    print(f"after {train(teacher, students, texts, arguments):,} texts:")
    cosines = {
        name: report(f"student, {name}", *embed_timed(each, held_out), target) for name, each in students.items()
    }
    best = max(cosines, key=cosines.get)
    students[best].save_pretrained(arguments.output)
    print(f"saved the student trained {'on ' * (best == 'vectors alone')}{best} in {arguments.output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a text on each line")
    parser.add_argument("--minutes", type=float, default=10, help="of training, at most")
    parser.add_argument("--epochs", type=int, default=5, help="at most")
    parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("results/student"))
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.minutes > 0 or arguments.epochs < 1:
        parser.error("--minutes and --epochs must be above 0")
    try:
        distil(arguments)
    except (OSError, LookupError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
