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
    values = w1, np.zeros(HIDDEN_UNITS), w2, np.zeros(10)
    return [af.Variable(value.astype(np.float32)) for value in values]


def forward(weights, images):
    w1, b1, w2, b2 = weights
    return af.tanh(images @ w1 + b1) @ w2 + b2


def total_loss(weights, images, labels):
    """On the device of these rows. The tape follows the weights there and back."""
    logits = forward([w.to_device(images.device) for w in weights], images)
    return af.sum(af.nn.sparse_softmax_cross_entropy(logits, labels))


def train(devices, images, labels):
    """Gradient descent, with a share of the rows on each device and the weights on the first."""
    count = len(devices)
    shards = [
        (af.asarray(images[n::count], device=device), af.asarray(labels[n::count], device=device))
        for n, device in enumerate(devices)
    ]
    weights = initial_weights()
    optimizer = af.nn.SGD(weights, LEARNING_RATE)
    progress = tqdm(range(STEPS), desc="Training", unit="step")
    for step in progress:
        with af.GradientTape() as tape:
            loss = sum(total_loss(weights, *shard) for shard in shards) / len(images)
        optimizer.step(tape.gradient(loss, weights))
        # Only this read waits for the workers.
        if step % 10 == 9:
            progress.set_postfix(loss=f"{float(loss):.3f}")
    return weights


def accuracy(weights, images, labels):
    logits = forward(weights, af.asarray(images))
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
