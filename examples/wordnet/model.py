"""The model and its training loop, which are the same on Rowire and on plain PyTorch.

A synset is a vector, and a pair's score is the dot product of its two.
"""

import sys

import torch

WIDTH = 64
BATCH = 2048  # pairs in a step, over all workers
NEGATIVES = 256  # random synsets in a step, which all its pairs share
LR = 0.15


def initial(synsets: int) -> torch.Tensor:
    return torch.randn(synsets, WIDTH, generator=torch.Generator().manual_seed(0)) * 0.03


def loss_of(
    embedding: torch.nn.Module, pairs: torch.Tensor, negatives: torch.Tensor
) -> torch.Tensor:
    """Each synset must pick its ancestor from among the negatives.

    This is a sum, so the workers' gradients add up to that of the whole batch.
    """
    synset, ancestor = embedding(pairs).unbind(1)
    right = (synset * ancestor).sum(1, keepdim=True)
    wrong = synset @ embedding(negatives).T
    return -torch.cat([right, wrong], 1).log_softmax(1)[:, 0].sum()


def fit(
    embedding: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    pairs: torch.Tensor,
    synsets: int,
    epochs: int,
    rank: int = 0,
    workers: int = 1,
) -> None:
    """Every worker draws the same batches, and takes its share of each."""
    rng = torch.Generator().manual_seed(1)
    for epoch in range(1, epochs + 1):
        batches = pairs[torch.randperm(len(pairs), generator=rng)].split(BATCH)
        total, seen = 0.0, 0
        for step, batch in enumerate(batches, 1):
            share = batch[rank::workers]
            loss = loss_of(embedding, share, torch.randint(synsets, (NEGATIVES,), generator=rng))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            total, seen = total + loss.item(), seen + len(share)
            if rank == 0:
                show(f"  epoch {epoch:2}/{epochs}  loss {total / seen:.3f}", step / len(batches))


def show(text: str, done: float) -> None:
    """A bar on a terminal, and otherwise a line when it would be full."""
    if sys.stdout.isatty():
        bar = "#" * int(30 * done)
        print(f"\r{text}  [{bar:.<30}]", end="\n" if done == 1 else "", flush=True)
    elif done == 1:
        print(text, flush=True)
