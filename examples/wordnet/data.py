"""WordNet's noun hierarchy, as pairs of a synset and one of its hypernyms."""

import functools
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Nouns:
    names: list[str]  # a synset's id is its index here
    ancestors: list[set[int]]
    train: torch.Tensor  # rows of (synset, ancestor)
    test: torch.Tensor
    implied: torch.Tensor  # for each test pair, whether a chain of training pairs leads to it


def read(folder: Path) -> tuple[dict[int, str], dict[int, list[int]]]:
    """Each synset's name and direct hypernyms, by its offset. The format is in wndb(5WN)."""
    if not ((folder / "index.noun").is_file() and (folder / "data.noun").is_file()):
        sys.exit(
            f"{folder} lacks WordNet's index.noun or data.noun. Run `apt install wordnet-base`, or "
            "get the database from https://wordnet.princeton.edu and name its folder with --data."
        )
    senses = {f[0]: f[-int(f[2]) :] for f in records(folder / "index.noun")}
    names, parents = {}, {}
    for f in records(folder / "data.noun"):
        word = f[4].lower()
        names[int(f[0])] = f"{word}.n.{senses[word].index(f[0]) + 1:02}"
        parents[int(f[0])] = [int(f[i + 1]) for i, x in enumerate(f) if x in ("@", "@i")]
    return names, parents


def records(path: Path) -> list[list[str]]:
    """The fields of each line, without the gloss. Indented lines are the licence."""
    with path.open() as lines:
        return [line.partition("|")[0].split() for line in lines if not line.startswith(" ")]


def load(folder: Path, under: str) -> Nouns:
    """The transitive closure of the hierarchy from `under` down, split the same way every time."""
    names, parents = read(folder)

    @functools.cache
    def above(synset: int) -> set[int]:
        return set(parents[synset]).union(*map(above, parents[synset]))

    top = next((synset for synset, name in names.items() if name == under), None)
    if top is None:
        sys.exit(f"WordNet has no synset {under}; a name looks like animal.n.01")
    ids = {s: i for i, s in enumerate(s for s in names if s == top or top in above(s))}
    ancestors = [{ids[a] for a in above(s) if a in ids} for s in ids]

    # A synset gives at most one test pair, and never its only pair.
    rng = random.Random(0)
    able = [s for s, found in enumerate(ancestors) if len(found) > 1]
    if len(able) < 100:
        sys.exit(f"too few synsets lie under {under}; choose a broader one, such as animal.n.01")
    chosen = rng.sample(able, min(len(able) // 4, MOST_HELD_OUT))
    held = {s: rng.choice(sorted(ancestors[s])) for s in chosen}
    kept = [found - {held.get(s)} for s, found in enumerate(ancestors)]

    @functools.cache
    def reached(synset: int) -> set[int]:
        return kept[synset].union(*map(reached, kept[synset]))

    return Nouns(
        names=[names[s] for s in ids],
        ancestors=ancestors,
        train=torch.tensor([(s, a) for s, found in enumerate(kept) for a in sorted(found)]),
        test=torch.tensor(list(held.items())),
        implied=torch.tensor([a in reached(s) for s, a in held.items()]),
    )
