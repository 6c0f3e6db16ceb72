"""A small neural network that learns three spirals, with backpropagation written out."""

import copy
import json
import pickle

import numpy as np

rng = np.random.default_rng(seed=3)


def spirals(n, classes):
    X = np.zeros((n * classes, 2), dtype=np.float32)
    y = np.repeat(np.arange(classes, dtype="uint8"), n)
    for c in range(classes):
        r = np.linspace(0.1, 1, n)
        angle = c * 2 * np.pi / classes + 3.5 * r + rng.normal(0, 0.2, n)
        X[y == c] = np.column_stack((r * np.sin(angle), r * np.cos(angle)))
    order = rng.permutation(len(y))
    return X[order], y[order]


def forward(p, X):
    hidden = np.maximum(0, X.dot(p["W1"]) + p["b1"])
    z = np.matmul(hidden, p["W2"]) + p["b2"]
    z -= np.max(z, axis=1, keepdims=True)
    np.exp(z, out=z)
    return hidden, z / z.sum(axis=1, keepdims=True)


def loss_and_grads(p, X, y):
    hidden, probs = forward(p, X)
    loss = -np.log(probs[range(len(y)), y] + np.finfo(float).eps).mean()
    dz = (probs - np.eye(3)[y]) / X.shape[0]
    dh = dz @ p["W2"].T
    dh[hidden <= 0] = 0
    return loss, {"W1": X.T @ dh, "b1": dh.sum(0), "W2": hidden.T @ dz, "b2": dz.sum(0)}


def numeric_grad(p, key, X, y, h=1e-6):
    grad = np.empty_like(p[key])
    for ix in np.ndindex(grad.shape):
        old = p[key][ix]
        p[key][ix] = old + h
        up = loss_and_grads(p, X, y)[0]
        p[key][ix] = old - h
        grad[ix] = (up - loss_and_grads(p, X, y)[0]) / (2 * h)
        p[key][ix] = old
    return grad


X, y = spirals(80, 3)
X = (X - X.mean(0)) / X.std(0)
X_train, X_test = np.split(X, [180])
y_train, y_test = y[:180], y[180:]
params = {
    "W1": rng.standard_normal((2, 24)),
    "b1": np.zeros(24),
    "W2": rng.uniform(-1, 1, (24, 3)) * np.sqrt(2 / 24),
    "b2": np.zeros(3),
}
print(X.dtype, y.dtype, {k: v.shape for k, v in params.items()})
print("parameters:", sum(np.prod(v.shape) for v in params.values()))
exact = loss_and_grads(params, X[:8], y[:8])[1]["b2"]
print("gradient check:", np.allclose(exact, numeric_grad(params, "b2", X[:8], y[:8]), atol=1e-6))

velocity = {k: np.zeros_like(v) for k, v in params.items()}
best, best_loss, log = None, np.inf, []
for epoch, lr in enumerate(np.geomspace(0.3, 0.05, 30)):
    losses = []
    for batch in np.array_split(rng.permutation(180), 4):
        loss, grads = loss_and_grads(params, X_train[batch], y_train[batch])
        losses.append(loss)
        for k, w in params.items():
            velocity[k] = 0.9 * velocity[k] - lr * grads[k].clip(-1, 1)
            w += velocity[k]
    log.append(np.mean(losses))
    if log[-1] < best_loss:
        best, best_loss = copy.deepcopy(params), log[-1]
    if epoch % 5 == 0:
        accuracy = (forward(params, X_test)[1].argmax(1) == y_test).mean()
        print(f"epoch {epoch:02d} lr {lr:.3f} loss {log[-1]:.4f} test {accuracy:.1%}")

with open("weights.pkl", "wb") as file:
    pickle.dump(best, file)
with open("weights.pkl", "rb") as file:
    hidden, probs = forward(pickle.load(file), X_test)
guess = np.argmax(probs, axis=-1)
confusion = np.zeros((3, 3), int)
np.add.at(confusion, (y_test, guess), 1)
print(confusion, "recall", confusion.diagonal() / confusion.sum(1))
sure = np.take_along_axis(probs, guess[:, None], axis=1).squeeze()
print("least sure:", sure.argsort()[:3], "dead units:", np.where(~hidden.any(axis=0))[0])
print("first guesses:", [("red", "green", "blue")[g] for g in guess[:5]])
print(json.dumps({"loss": round(best_loss, 5), "right": confusion.trace().item()}))
