"""PCA and k-means from scratch on the wine data, compared with scikit-learn."""

import numpy as np
import numpy.linalg as LA
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

np.set_printoptions(precision=3, suppress=True)


class MyKMeans:
    def __init__(self, k, random_state=0):
        self.k = k
        self.random = np.random.RandomState(random_state)

    def distances(self, data, centers):
        return ((data[:, None] - np.asarray(centers)[None]) ** 2).sum(-1)

    def fit(self, data):
        if not isinstance(data, np.ndarray):
            data = np.array(data)
        if not np.issubdtype(data.dtype, np.floating):
            data = data.astype(float)
        # k-means++ start
        centers = data[[self.random.randint(len(data))]]
        while len(centers) < self.k:
            d = self.distances(data, centers).min(axis=1)
            pick = self.random.choice(len(data), p=d / d.sum())
            centers = np.append(centers, [data[pick]], axis=0)
        self.rounds = 0
        while True:
            self.rounds += 1
            self.labels = self.distances(data, centers).argmin(axis=1)
            moved = np.array([data[self.labels == j].mean(axis=0) for j in range(self.k)])
            if LA.norm(moved - centers) < 1e-9:
                break
            centers = moved
        self.centers = centers
        self.inertia = np.sum((data - centers[self.labels]) ** 2)
        return self


wine = load_wine()
data, target, names = wine.data, wine.target, np.array(wine.feature_names)
print("Data:", data.shape, "Classes:", np.unique(target, return_counts=True))
Z = (data - np.mean(data, axis=0)) / np.std(data, axis=0)
print("Outliers (row, column):", np.argwhere(np.abs(Z) > 3.5).tolist())

corr = np.corrcoef(Z.T)
a, b = divmod(np.abs(np.triu(corr, 1)).argmax(), corr.shape[1])
print("Most correlated:", names[a], "and", names[b], f"({corr[a, b]:.3f})")

# PCA: eigenvectors of the covariance, biggest first, with the signs fixed
values, vectors = LA.eigh(np.cov(Z.T))
values, vectors = values[::-1], np.fliplr(vectors)
vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(13)])
explained = np.cumsum(values) / values.sum()
keep = np.argmax(explained > 0.8) + 1
print("Explained:", explained, "-> keep", keep)
print("PC1 is mostly", names[np.argsort(-np.abs(vectors[:, 0]))[:3]])
scores = Z @ vectors[:, :keep]

pca = PCA(n_components=keep).fit(Z)
print("Same variances as sklearn:", np.allclose(pca.explained_variance_, values[:keep]))
print("Same scores as sklearn:", np.allclose(np.abs(pca.transform(Z)), np.abs(scores)))

models = {k: MyKMeans(k, 1).fit(scores) for k in np.arange(2, 6)}
for k, model in models.items():
    print(f"k={k} rounds={model.rounds} inertia={model.inertia:.2f}", np.bincount(model.labels))
labels = models[3].labels
print("Rand index:", round(adjusted_rand_score(target, labels), 4))
print(np.histogram2d(target, labels, bins=3)[0].astype(int))
print(models[3].centers[np.lexsort(models[3].centers.T[::-1])])

# leave-one-out nearest neighbours
D = np.sqrt(models[3].distances(scores, scores))
D[np.diag_indices_from(D)] = np.inf
near = np.argpartition(D, 5, axis=1)[:, :5]
votes = np.apply_along_axis(lambda row: np.bincount(row).argmax(), 1, target[near])
print("5-NN accuracy:", np.mean(votes == target).round(4), "wrong:", *np.nonzero(votes != target))
print("Tiny test:", MyKMeans(2).fit([[0, 0], [0, 1], [9, 9], [8, 9]]).centers.tolist())
