"""Train embeddings of WordNet's nouns on Rowire and on plain PyTorch, and compare the two."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import data
import model
import report


def command(*arguments: object) -> None:
    """Run the `rowire` command, which says why if it fails."""
    if status := subprocess.call([sys.executable, "-m", "rowire", *map(str, arguments)]):
        sys.exit(status)


def on_rowire(nouns: data.Nouns, epochs: int, folder: Path) -> torch.Tensor:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "names.txt").write_text("\n".join(nouns.names) + "\n")
    torch.save(nouns.train, folder / "pairs.pt")

    worker = sys.executable, Path(__file__).with_name("train.py"), folder, epochs
    command("launch", "-n", 2, "-s", 2, "--", *worker)
    command("export", folder / "checkpoint", "synsets", folder / "synsets.npy")
    return torch.from_numpy(np.load(folder / "synsets.npy"))


def on_pytorch(nouns: data.Nouns, epochs: int) -> torch.Tensor:
    synsets = len(nouns.names)
    embedding = torch.nn.Embedding(synsets, model.WIDTH, sparse=True)
    embedding.load_state_dict({"weight": model.initial(synsets)})
    optimizer = torch.optim.Adagrad(embedding.parameters(), lr=model.LR)
    # PyTorch's Adagrad warns unless these checks are explicitly on or off.
    with torch.sparse.check_sparse_tensor_invariants(False):
        model.fit(embedding, optimizer, nouns.train, synsets, epochs)
    return embedding.weight.detach()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "run", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="/usr/share/wordnet", help="WordNet's folder")
    parser.add_argument("--out", type=Path, default="wordnet-run", help="the folder for results")
    parser.add_argument("--under", default="entity.n.01", help="the top of the hierarchy")
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training pairs")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    return args


def main() -> None:
    args = arguments()
    torch.set_num_threads(min(4, len(os.sched_getaffinity(0))))  # a step is too small for more

    nouns = data.load(args.data, args.under)
    synsets = len(nouns.names)
    print(f"WordNet, by Princeton University: {synsets:,} noun synsets from {args.under} down")
    print(f"{len(nouns.train):,} pairs to train on, and {len(nouns.test):,} held out")

    print("\nTraining on Rowire, with two workers and two servers", flush=True)
    exported = on_rowire(nouns, args.epochs, args.out)
    print("\nTraining on nn.Embedding, in one process", flush=True)
    plain = on_pytorch(nouns, args.epochs)

    print(f"\nThe rank of a held-out ancestor among all {synsets:,} synsets", flush=True)
    tables = {
        "Rowire": exported,
        "nn.Embedding": plain,
        # With one positive number in each row, every synset prefers the commonest ancestors.
        "popularity": 1.0 + nouns.train[:, 1].bincount(minlength=synsets)[:, None],
        "chance": model.initial(synsets),
    }
    ranked = {name: report.ranks(table, nouns) for name, table in tables.items()}
    report.print_scores(ranked, nouns.implied)

    print(f"\nNearest neighbours in {args.out / 'synsets.npy'}, by cosine")
    report.print_neighbours(exported, nouns.names)

    (ours, _), (theirs, noise) = report.mrr(ranked["Rowire"]), report.mrr(ranked["nn.Embedding"])
    gap = f"their MRRs differ by {abs(ours - theirs):.5f}, and the standard error is {noise:.5f}"
    if not abs(ours - theirs) <= noise:
        sys.exit(f"\nRowire and nn.Embedding disagree: {gap}")
    print(f"\nRowire and nn.Embedding agree: {gap}")


if __name__ == "__main__":
    main()
