"""Classify handwritten digits with scikit-learn, with the arithmetic on a worker.

It starts a private local cluster, or uses the one that AFIELD_ADDRESS names.
"""

import os

# SciPy reads this when it is imported, and scikit-learn's dispatch needs it.
os.environ["SCIPY_ARRAY_API"] = "1"

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import afield as af

sklearn.set_config(array_api_dispatch=True)


def accuracy(images, labels):
    """Plain scikit-learn, which computes wherever its input lives."""
    train, test, train_labels, test_labels = train_test_split(images, labels, random_state=0)
    model = make_pipeline(MinMaxScaler(), PCA(40), LinearDiscriminantAnalysis())
    return model.fit(train, train_labels).score(test, test_labels)


images, labels = load_digits(return_X_y=True)
print(f"accuracy with NumPy:  {accuracy(images, labels):.4f}")

with af.connect() as ctx, af.forbid_downloads():
    print(f"accuracy with afield: {accuracy(af.asarray(images), af.asarray(labels)):.4f}")
    stats = ctx.stats()
    print(f"{stats.ops} ops on the worker, {stats.reads} reads, {stats.bytes_received} bytes back")
