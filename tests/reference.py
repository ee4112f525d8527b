"""Serial training written from the definitions. It shares no code with hetps."""

import numpy as np


def rounds(samples, batch_sizes):
    """For ever: each worker's rows in the next round, in file order."""
    whole, before = sum(batch_sizes), np.cumsum([0, *batch_sizes])
    while True:
        for start in range(0, samples, whole):
            edges = start + min(whole, samples - start) * before // whole
            yield [np.arange(edges[i], edges[i + 1]) for i in range(len(batch_sizes))]


def gradient(weights, x, y):
    depth, inputs = len(weights) // 2, [x]
    for layer in range(depth):
        z = inputs[-1] @ weights[f"{2 * layer}.weight"].T + weights[f"{2 * layer}.bias"]
        inputs.append(np.maximum(z, 0))
    softmax = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    error, result = (softmax - np.eye(z.shape[1])[y]) / len(y), {}
    for layer in reversed(range(depth)):
        result[f"{2 * layer}.weight"] = error.T @ inputs[layer]
        result[f"{2 * layer}.bias"] = error.sum(axis=0)
        error = error @ weights[f"{2 * layer}.weight"] * (inputs[layer] > 0)
    return result


def clipped(gradients, limit):
    norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
    return {name: g * min(1, (limit or np.inf) / (norm + 1e-6)) for name, g in gradients.items()}


def least_seen(delay, wave, bound, workers):
    """What a deterministic run's minibatch p of worker i sees."""

    def sees(i, p, name):
        others = wave * max(0, (p - delay) // wave - bound)
        return [max(0, p - delay) if j == i else others for j in range(workers)]

    return sees


def stale_sgd(
    start,
    x,
    y,
    batch_sizes,
    steps,
    sees,
    lr,
    momentum=0.0,
    decay=0.0,
    combine="mean",
    clip=None,
    damping=0,
    lookahead=False,
):
    """Each worker has its own momentum. `sees(i, p, name)` says which updates were there."""
    sampler = rounds(len(y), batch_sizes)
    batches = [next(sampler) for _ in range(steps)]
    updates = [[] for _ in batch_sizes]
    velocities = [dict.fromkeys(start, 0.0) for _ in batch_sizes]

    def weights_with(counts):
        return {
            name: value
            + sum(u[name] for mine, n in zip(updates, counts(name), strict=True) for u in mine[:n])
            for name, value in start.items()
        }

    def can_run(i):
        p = len(updates[i]) + 1
        return p <= steps and all(
            n <= len(made)
            for name in start
            for n, made in zip(sees(i, p, name), updates, strict=True)
        )

    while (i := next(filter(can_run, range(len(updates))), None)) is not None:
        p = len(updates[i]) + 1
        weights = weights_with(lambda name, i=i, p=p: sees(i, p, name))
        rows, update = batches[p - 1][i], dict.fromkeys(start, 0.0)
        share = len(rows) / sum(map(len, batches[p - 1])) if combine == "mean" else 1
        for name, g in (
            clipped(gradient(weights, x[rows], y[rows]), clip).items() if len(rows) else ()
        ):
            velocities[i][name] = momentum * velocities[i][name] + g + decay * weights[name]
            lag, direction = (
                np.maximum(0, p - 1 - np.array(sees(i, p, name))).mean(),
                velocities[i][name],
            )
            if lookahead:
                kept = momentum**lag
                direction = kept * direction + (1 - kept) / (1 - momentum) * (
                    g + decay * weights[name]
                )
            update[name] = -lr * share * direction / (1 + lag) ** damping
        updates[i].append(update)
    assert all(len(made) == steps for made in updates)
    return weights_with(lambda name: [steps] * len(updates))


def delayed_descent(start, x, y, batch_sizes, steps, delay, lr, momentum=0.0, decay=0.0, clip=None):
    """One optimizer on whole rounds. Worker i has a weight as it was `delay(i, name)` steps ago."""
    history, velocity, sampler = [start], dict.fromkeys(start, 0.0), rounds(len(y), batch_sizes)
    for p in range(1, steps + 1):
        batches, total = next(sampler), dict.fromkeys(start, 0.0)
        for i, rows in enumerate(batches):
            weights = {name: history[max(0, p - delay(i, name))][name] for name in start}
            for name, g in gradient(weights, x[rows], y[rows]).items() if len(rows) else ():
                total[name] += g * len(rows) / sum(map(len, batches))
        for name, g in clipped(total, clip).items():
            velocity[name] = momentum * velocity[name] + g + decay * history[-1][name]
        history.append({name: history[-1][name] - lr * velocity[name] for name in start})
    return history[-1]
