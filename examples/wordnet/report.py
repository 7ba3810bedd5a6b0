"""What a table has learned: link prediction, and nearest neighbours."""

import math

import torch

from data import Nouns

SHOWN = ["dog.n.01", "salmon.n.01", "owl.n.01", "violin.n.01", "paris.n.01", "algebra.n.01"]


def ranks(table: torch.Tensor, nouns: Nouns) -> torch.Tensor:
    """Each held-out ancestor's place among all synsets, from 1. A tie counts against it.

    The synset itself and its other ancestors are not wrong answers, so they are left out.
    """
    found = []
    for pairs in nouns.test.split(64):
        scores = table[pairs[:, 0]] @ table.T
        right = scores.gather(1, pairs[:, 1:])
        for row, synset in zip(scores, pairs[:, 0].tolist(), strict=True):
            row[[synset, *nouns.ancestors[synset]]] = -math.inf
        found.append(1 + len(table) - (scores < right).sum(1, dtype=torch.int32))
    return torch.cat(found)


def mrr(ranks: torch.Tensor) -> tuple[float, float]:
    """The mean reciprocal rank, and its standard error over the pairs."""
    return float((1 / ranks).mean()), float((1 / ranks).std()) / math.sqrt(len(ranks))


def print_scores(ranked: dict[str, torch.Tensor], implied: torch.Tensor) -> None:
    def columns(ranks: torch.Tensor) -> str:
        mean, error = mrr(ranks)
        return f"{mean:.4f} ± {error:.4f} {(ranks <= 10).float().mean():7.3f} {ranks.median():7}"

    titles = f"all {len(implied):,} pairs", f"the {int((~implied).sum()):,} that are not implied"
    heads = f"{'MRR':15} hits@10  median"
    print(f"  {'':14}{titles[0]:35}{titles[1]}\n  {'':14}{heads}    {heads}")
    for name, each in ranked.items():
        print(f"  {name:14}{columns(each)}    {columns(each[~implied])}")


def print_neighbours(table: torch.Tensor, names: list[str]) -> None:
    unit = torch.nn.functional.normalize(table)
    for name in [name for name in SHOWN if name in names] or names[:3]:
        nearest = (unit @ unit[names.index(name)]).topk(5).indices[1:]
        print(f"  {name:14}{', '.join(names[i] for i in nearest)}")
