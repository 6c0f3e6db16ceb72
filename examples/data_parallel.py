"""Train one digit classifier on several workers at once, and compare it with a one-worker run.

Each worker has a share of the rows and its own copy of the weights. An all-reduce gives all of them
the same gradient, bit for bit, so the copies never drift apart.
"""

import argparse
import itertools

import numpy as np

import afield as af

LEARNING_RATE = 0.5


def initial_weights(widths, dtype):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    return [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(dtype) for shape in shapes]


def forward(weights, x):
    for w in weights[:-1]:
        x = af.tanh(x @ w)
    return x @ weights[-1]


@af.grad
def gradients(weights, images, labels):
    # A sum, since the mean of uneven shards' means is not the batch's mean.
    return af.sum(af.nn.sparse_softmax_cross_entropy(forward(weights, images), labels))


class Trainer:
    def __init__(self, devices, weights, images, labels):
        self.rate = LEARNING_RATE / len(images)
        self.images, self.labels = af.shard(images, devices), af.shard(labels, devices)
        # A list of weights for each device.
        self.replicas = transposed(af.replicate(w, devices) for w in weights)

    def step(self):
        local = map(gradients, self.replicas, self.images, self.labels)
        totals = transposed(af.all_reduce(parts) for parts in transposed(local))
        self.replicas = [
            [w - self.rate * total for w, total in zip(weights, own, strict=True)]
            for weights, own in zip(self.replicas, totals, strict=True)
        ]


def transposed(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def train(devices, images, labels, steps):
    trainer = Trainer(devices, initial_weights([64, 64, 10], images.dtype), images, labels)
    for _ in range(steps):
        trainer.step()
    return [[w.numpy() for w in weights] for weights in trainer.replicas]


def main():
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--ray", help='"auto", "local" or HOST:PORT')
    options = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    images /= 16

    with af.connect(workers=options.workers, ray=options.ray) as ctx:
        first, *others = train(ctx.devices, images, labels, options.steps)
        [alone] = train(ctx.devices[:1], images, labels, options.steps)
        accuracy = float(af.mean(af.argmax(forward(first, af.asarray(images)), axis=1) == labels))
    agree = all(all(map(np.array_equal, first, other)) for other in others)
    gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(first, alone, strict=True))
    print(f"Training accuracy on {1 + len(others)} workers: {accuracy:.1%}")
    print(f"Their weights are identical: {agree}")
    print(f"Largest difference from the weights of one worker: {gap:.1e}")


if __name__ == "__main__":
    main()
