"""Probability problem set 4, done by simulation."""

import math
from collections import Counter

import numpy as np

np.random.seed(2024)

print("Problem 1: pi")
estimates = []
for n in 10 ** np.arange(2, 5):
    pts = np.random.rand(n, 2)
    estimates.append(4 * np.mean(pts[:, 0] ** 2 + pts[:, 1] ** 2 <= 1))
print(estimates, "errors", [round(abs(e - math.pi), 4) for e in estimates])

print("Problem 2: two dice")
rolls = np.random.randint(1, 7, size=(300, 2))
tally = {}
for total in rolls.sum(axis=1):
    tally[total] = tally.get(total, 0) + 1
print(dict(sorted(tally.items())))
print("sevens:", tally[7], "doubles:", sum(rolls[:, 0] == rolls[:, 1]))
print(Counter(map(tuple, np.sort(rolls))).most_common(2))
exact = np.bincount(np.add.outer(range(1, 7), range(1, 7)).ravel())[2:] / 36
seen = np.bincount(rolls.sum(1), minlength=13)[2:]
print("chi2 =", np.round(((seen - 300 * exact) ** 2 / (300 * exact)).sum(), 3))

print("Problem 3: birthdays")
for people in [10, 23, 50]:
    hits = 0
    for _ in range(60):
        days = np.random.choice(365, people)
        if len(np.unique(days)) < people:
            hits += 1
    print(people, round(hits / 60, 3), round(1 - np.prod(1 - np.arange(people) / 365), 3))

print("Problem 4: cards")
deck = np.array([r + s for s in "SHDC" for r in "A23456789TJQK"])
np.random.shuffle(deck)
for hand in np.split(deck[:15], 3):
    print(" ".join(hand), "- aces:", np.isin(hand, ["AS", "AH", "AD", "AC"]).sum())

print("Problem 5: random walks")
rng = np.random.default_rng(7)  # the lecturer says to use this one now
walks = rng.choice([-1, 1], size=(400, 200)).cumsum(axis=1)
reached = (np.abs(walks) >= 20).any(1)
first = (np.abs(walks[reached]) >= 20).argmax(1)
print(reached.sum(), "reach 20, median time", np.median(first))
print("worst drawdown", (np.maximum.accumulate(walks, axis=1) - walks).max())
counts, edges = np.histogram(walks[:, -1], bins=8, range=(-48, 48))
for c, left in zip(counts, edges, strict=False):
    print(f"{left:6.1f} | " + "#" * (c // 4))

print("Problem 6: Metropolis for a Laplace density")
chain = np.zeros(300)
for i in range(1, len(chain)):
    proposal = chain[i - 1] + np.random.normal(scale=2)
    if np.log(np.random.random()) < abs(chain[i - 1]) - abs(proposal):
        chain[i] = proposal
    else:
        chain[i] = chain[i - 1]
print("mean", chain.mean().round(4), "var", chain.var().round(4), "moves", len(set(chain)) - 1)

print("Problem 7: bootstrap and correlated normals")
waits = rng.exponential(3.0, 40)
boot = waits[rng.integers(0, 40, (1000, 40))].mean(axis=1)
lo, hi = np.quantile(boot, [0.025, 0.975])
print(f"mean wait {waits.mean():.3f} in [{lo:.3f}, {hi:.3f}]")
xy = rng.multivariate_normal([0, 1], [[2, 0.9], [0.9, 1]], size=2000, method="cholesky")
print(np.cov(xy, rowvar=False).round(3), np.corrcoef(*xy.T)[0, 1].round(3))
print(rng.poisson(4, 8), rng.binomial(10, 0.3), rng.multinomial(20, [0.5, 0.3, 0.2]))
print(repr(rng.permutation(6)), repr(rng.dirichlet(np.ones(3)).round(3)))
