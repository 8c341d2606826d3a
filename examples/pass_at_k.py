"""Advantages of your own: train for the best of k tries, not for the mean one.

lean-train grpo_qwen --advantages examples/pass_at_k.py:advantages
"""

from itertools import combinations
from statistics import fmean


def advantages(group, k=4):
    """How much better the sets of k tries that hold an episode do than all sets. For 0 or 1, the best is pass@k."""
    sets = combinations(range(len(group)), min(k, len(group) - 1))
    best = {tries: max(group[index].reward for index in tries) for tries in sets}
    mean = fmean(best.values())
    return [fmean(value - mean for tries, value in best.items() if index in tries) for index in range(len(group))]
