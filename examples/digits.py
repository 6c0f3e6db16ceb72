"""Train a digit classifier on two workers, then cancel minutes of work and keep the weights."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import afield as af

STEPS = 300
LEARNING_RATE = 0.5
HIDDEN_UNITS = 64
NEEDLESS_WORK_S = 300


def initial_weights():
    rng = np.random.default_rng(0)
    w1 = rng.normal(size=(64, HIDDEN_UNITS)) / 8
    w2 = rng.normal(size=(HIDDEN_UNITS, 10)) / 8
    return [af.asarray(w, dtype=af.float32) for w in (w1, np.zeros(HIDDEN_UNITS), w2, np.zeros(10))]


def forward(weights, images):
    w1, b1, w2, b2 = weights
    hidden = af.tanh(images @ w1 + b1)
    return hidden, hidden @ w2 + b2


def loss_and_gradients(weights, images, targets):
    """The cross-entropy summed over these rows, and its gradient for each weight."""
    hidden, logits = forward(weights, images)
    shifted = logits - af.max(logits, axis=1, keepdims=True)
    log_odds = shifted - af.log(af.sum(af.exp(shifted), axis=1, keepdims=True))
    d_logits = af.exp(log_odds) - targets
    d_hidden = (d_logits @ weights[2].T) * (1 - hidden * hidden)
    gradients = [images.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]
    return -af.sum(targets * log_odds), gradients


def train(devices, images, labels):
    """Gradient descent, with a share of the rows on each device and the weights on the first."""
    targets, count = np.eye(10, dtype=np.float32)[labels], len(devices)
    shards = [
        (af.asarray(images[n::count], device=device), af.asarray(targets[n::count], device=device))
        for n, device in enumerate(devices)
    ]
    weights = initial_weights()
    progress = tqdm(range(STEPS), desc="Training", unit="step")
    for step in progress:
        replicas = [[w.to_device(device) for w in weights] for device in devices]
        losses, gradients = zip(
            *[loss_and_gradients(w, *shard) for w, shard in zip(replicas, shards, strict=True)],
            strict=True,
        )
        with af.device(devices[0]):
            for w, *parts in zip(weights, *gradients, strict=True):
                w -= LEARNING_RATE / len(images) * sum(parts)
        # Only this read waits for the workers.
        if step % 10 == 9:
            progress.set_postfix(loss=f"{float(sum(losses)) / len(images):.3f}")
    return weights


def accuracy(weights, images, labels):
    _, logits = forward(weights, af.asarray(images))
    return float(af.mean(af.argmax(logits, axis=1) == labels))


def queue_and_cancel(ctx):
    matrices = [af.eye(1000, device=device).wait() for device in ctx.devices]
    started = time.perf_counter()
    for product in [x @ x for x in matrices]:
        product.wait()
    products = round(NEEDLESS_WORK_S / (time.perf_counter() - started))

    with af.CancellationManager() as manager:
        for _ in range(products):
            matrices = [x @ x for x in matrices]
    print(f"Queued {products:,} matrix products on each worker, about {NEEDLESS_WORK_S} s of work.")
    try:
        manager.wait(timeout=1)
    except TimeoutError:
        started = time.perf_counter()
        manager.cancel("the demo has seen enough")
        ctx.sync()
        print(f"Cancelled: both workers were idle {time.perf_counter() - started:.3f} s later.")
    try:
        matrices[0].wait()
    except af.CancelledError as error:
        print(f"Reading the unfinished product raises CancelledError: {error}")


def main():
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, random_state=0, stratify=labels
    )
    with af.connect(workers=2) as ctx:
        workers = ", ".join(f"{worker.name} (process {worker.pid})" for worker in ctx.workers)
        print(f"Coordinator at {ctx.address}, with {workers}")
        weights = train(ctx.devices, train_images, train_labels)
        print(f"Held-out accuracy: {accuracy(weights, test_images, test_labels):.1%}")
        queue_and_cancel(ctx)
        values = sum(w.numpy().size for w in weights)
        score = accuracy(weights, test_images, test_labels)
        print(f"Read all {values:,} trained weights. Accuracy after the cancel: {score:.1%}")


if __name__ == "__main__":
    main()
