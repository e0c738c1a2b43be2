"""A deliberately naive H-SGD in NumPy. It shares no code with the library.

A tree is a list of levels, innermost first; a level is a list of (workers, period).
"""

import numpy as np


def mean_of(values, weights, members):
    return sum(weights[j] * values[j] for j in members) / sum(weights[j] for j in members)


def hold_rounds(models, tree, weights, step, warmup=0):
    models = list(models)
    for level in tree:
        for members, period in level:
            if step % period == 0 or step <= warmup:
                mean = mean_of(models, weights, members)
                for j in members:
                    models[j] = mean
    return models


def trajectory(start, gradient, lr, tree, weights, steps, warmup=0, counts=None):
    """Every worker's model after every step. Worker j stops stepping after ``counts[j]``."""
    models, history = [start] * len(weights), []
    for step in range(1, steps + 1):
        models = [
            x if counts and step > counts[j] else x - lr * gradient(j, step, x)
            for j, x in enumerate(models)
        ]
        models = hold_rounds(models, tree, weights, step, warmup)
        history.append(np.stack(models))
    return np.stack(history)


def divergence(vectors, tree, weights):
    """By level: the figure over everyone, and the figure of each group."""
    inner, levels, groups = list(vectors), [], []
    for level in tree:
        outer = hold_rounds(vectors, [level], weights, step=0)
        distances = [np.sum((a - b) ** 2) for a, b in zip(inner, outer, strict=True)]
        levels.append(mean_of(distances, weights, range(len(weights))))
        groups.append([mean_of(distances, weights, members) for members, _ in level])
        inner = outer
    return levels, groups
