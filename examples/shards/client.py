"""Usage: client.py RANK TRANSPORT. Pushes two rows of each table, and pulls all eight."""

import sys

import numpy as np

import rowire

rank, transport = int(sys.argv[1]), sys.argv[2]
with rowire.create("dist_async", rank=rank, ip_config="ip_config.txt", transport=transport) as kv:
    rows = np.full((2, 3), rank + 1, np.float32)
    kv.push(["ndata", "edata"], [rows, 10 * rows], ids=[2 * rank, 2 * rank + 1])
    kv.barrier()
    ndata, edata = kv.pull(["ndata", "edata"], ids=range(8))
    print(f"client {rank} on {kv.links()[0].transport}: {ndata[:, 0]} {edata[:, 0]}")
