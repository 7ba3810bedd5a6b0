"""One script for the scheduler, the servers and the workers, as under MXNet."""

import numpy as np

import rowire

# In the scheduler and the servers, this serves until the workers have left, and then exits.
kv = rowire.create("dist_device_sync")
kv.init("w", np.zeros((2, 3), np.float32))

sums = []
for x in range(5):
    kv.push("w", np.full((2, 3), x, np.float32))
    sums.append(int(kv.pull("w")[0, 0]))
print(f"worker {kv.rank} pulled {sums}")
