"""Usage: server.py ID. A server that brings two rows of each table, as DGL's servers do."""

import sys

import numpy as np

import rowire

server_id = int(sys.argv[1])
ids = [2 * server_id, 2 * server_id + 1]
shards = {name: rowire.Shard(np.zeros((2, 3), np.float32), ids) for name in ("ndata", "edata")}
rowire.serve(server_id=server_id, ip_config="ip_config.txt", workers=4, shards=shards)
