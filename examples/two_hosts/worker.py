"""Worker 0 assigns some rows of a table of ones, and worker 1 reads them."""

import numpy as np

import rowire

with rowire.create("dist_async") as kv:
    table = kv.init("features", shape=(6, 2), fill=1, partition="range")
    if kv.rank == 0:
        table[[1, 4]] = np.array([[10, 11], [40, 41]], np.float32)
    kv.barrier()
    if kv.rank == 1:
        print("links:", [link.transport for link in kv.links()])
        print("rows:", table[:].tolist())
