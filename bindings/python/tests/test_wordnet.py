"""The short version of examples/wordnet: the animals alone, for a few epochs."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jobs import REPOSITORY, need

pytestmark = pytest.mark.usefixtures("torch")


@pytest.fixture
def run(processes):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return lambda *flags: processes.start(REPOSITORY / "examples/wordnet/run", *flags, PATH=path)


def saved(checkpoint):
    """The checkpoint's one table, read without Rowire, and the servers that held it."""
    manifest = json.loads((checkpoint / "rowire-manifest.json").read_text())
    (table,) = manifest["tables"]
    rows, servers = np.full(table["shape"], np.nan, np.float32), set()
    for file in (manifest["files"][piece["file"]] for piece in table["slices"]):
        tensors = load_file(checkpoint / file["name"])
        rows[tensors["0.ids"]] = tensors["0.values"]
        servers.add(file["server"])
    return rows, servers


def test_wordnet_is_learned_as_by_pytorch_and_exported(run, tmp_path):
    need(Path("/usr/share/wordnet/data.noun").exists(), "WordNet, from wordnet-base")
    out = tmp_path / "the results"
    output = run("--under", "animal.n.01", "--epochs", 6, "--out", out).finish(deadline=110)

    assert output.count("epoch  6/6") == 2
    assert "\r" not in output
    rows = re.findall(r"^  (\S+) +([\d.]+) ± ([\d.]+)", output, re.MULTILINE)
    mrr = {name: float(mean) for name, mean, _ in rows}
    error = {name: float(error) for name, _, error in rows}
    assert mrr["chance"] < 0.01
    assert mrr["Rowire"] > mrr["popularity"] + 0.1 > 0.5
    assert abs(mrr["Rowire"] - mrr["nn.Embedding"]) <= error["nn.Embedding"] < 0.02

    table, names = np.load(out / "synsets.npy"), (out / "names.txt").read_text().split()
    trained, servers = saved(out / "checkpoint")
    assert table.shape == (len(names), 64)
    assert np.array_equal(table, trained)
    assert servers == {0, 1}

    kinds = {"poodle.n.01": "dog.n.01", "sockeye.n.02": "fish.n.01", "barn_owl.n.01": "bird.n.01"}
    synsets, ancestors = (table[list(map(names.index, each))] for each in (kinds, kinds.values()))
    assert (synsets @ ancestors.T).argmax(1).tolist() == [0, 1, 2]
    assert re.search(r"^  dog\.n\.01 .*(canine|_dog|terrier|hound)", output, re.MULTILINE)


def test_without_the_data_the_example_says_how_to_get_it(run, tmp_path):
    process = run("--data", tmp_path / "absent")
    process.finish(status=1)
    assert "apt install wordnet-base" in process.logged
    assert "Traceback" not in process.logged
