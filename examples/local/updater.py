"""A store in one process: a push, a list that is summed, and an updater."""

import numpy as np

import rowire

ones = np.ones((2, 3), np.float32)

kv = rowire.create("local")
kv.init(3, 2 * ones)
print("initial value:", kv.pull(3)[0])

kv.push(3, 8 * ones)
print("a push assigns:", kv.pull(3)[0])

kv.push(3, [ones, ones, ones, ones])
print("a list is summed:", kv.pull(3)[0])


def add_twice(key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
    stored += 2 * pushed


kv.set_updater(add_twice)
kv.push(3, ones)
print("the updater adds twice the push:", kv.pull(3)[0])
