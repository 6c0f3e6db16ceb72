"""Train a small convolutional network on digits, and carry on after an interruption.

    python examples/resume_training.py digits.safetensors

Stop it at any time, with Ctrl-C or a kill, and run it again. It ends with the same weights, to the
last bit, as a run that was never stopped.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import afield as af

BATCH = 64
SHAPES = {"conv1": (3, 3, 1, 8), "conv2": (3, 3, 8, 16), "dense": (64, 10)}


def initial_weights():
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in SHAPES.items():
        values = rng.normal(scale=np.sqrt(2 / np.prod(shape[:-1])), size=shape)
        weights[name] = {
            "kernel": af.Variable(values.astype(np.float32)),
            "bias": af.Variable(np.zeros(shape[-1], np.float32)),
        }
    return weights


def forward(weights, x):
    for layer in (weights["conv1"], weights["conv2"]):
        x = af.nn.bias_add(af.nn.conv2d(x, layer["kernel"], padding="same"), layer["bias"])
        x = af.nn.max_pool2d(af.nn.relu(x), 2)
    return x.reshape(len(x), -1) @ weights["dense"]["kernel"] + weights["dense"]["bias"]


def train(checkpoint, epochs, images, labels):
    weights = initial_weights()
    optimizer = af.nn.Adam(weights, learning_rate=0.01)
    done, rng = af.Variable(0), af.random.default_rng(0)
    state = {"weights": weights, "optimizer": optimizer.state, "epochs": done, "rng": rng}
    if checkpoint.exists():
        af.load(checkpoint, into=state)
        print(f"Resuming after epoch {int(done)}", flush=True)

    @af.function
    def step(rows):
        with af.GradientTape() as tape:
            logits = forward(weights, images[rows])
            loss = af.mean(af.nn.sparse_softmax_cross_entropy(logits, labels[rows]))
        optimizer.step(tape.gradient(loss, weights))
        return loss

    for epoch in range(int(done), epochs):
        order = rng.permutation(len(images))
        batches = order[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        loss = af.mean(af.stack([step(rows) for rows in batches]))
        done.assign_add(1)
        af.save(checkpoint, state)
        print(f"Epoch {epoch + 1} saved: loss {float(loss):.4f}", flush=True)
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path, help="written after each epoch")
    parser.add_argument("--epochs", type=int, default=40)
    options = parser.parse_args()

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    parts = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    with af.connect():
        train_images, test_images, train_labels, test_labels = map(af.asarray, parts)
        weights = train(options.checkpoint, options.epochs, train_images, train_labels)
        guesses = af.argmax(forward(weights, test_images), axis=1)
        print(f"Held-out accuracy: {float(af.mean(guesses == test_labels)):.1%}")
        values = b"".join(w.tobytes() for layer in weights.values() for w in layer.values())
        print(f"SHA-256 of the weights: {hashlib.sha256(values).hexdigest()}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run the same command again to resume.") from None
