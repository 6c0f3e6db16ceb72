"""Linear algebra homework 6, on elimination, least squares and eigenvalues."""

import numpy as np
from numpy import linalg as la

np.set_printoptions(precision=4, suppress=True)


def show(label, value):
    if isinstance(value, np.ndarray) and value.ndim == 2:
        print(label, "=")
        print(value + 0)
    elif isinstance(value, (float, np.floating)):
        print(label, "=", format(value, ".6g"))
    else:
        print(label, "=", value)


# Q1. Gaussian elimination with partial pivoting
A = np.array([[2, 1, -1, 3], [4, 5, 2, -1], [-2, 3, 7, 1], [6, -1, 2, 5]])
b = np.array([13, 16, 29, 30])
n = len(A)
M = np.hstack((A, b.reshape(-1, 1))).astype(float)
for k in range(n):
    p = k + np.argmax(abs(M[k:, k]))
    if p != k:
        M[[k, p]] = M[[p, k]]
    for i in range(k + 1, n):
        M[i] -= M[i][k] / M[k][k] * M[k]
x = np.zeros(n)
for i in reversed(range(n)):
    x[i] = (M[i, -1] - np.dot(M[i, i + 1 : n], x[i + 1 :])) / M[i, i]
show("U", np.triu(M[:, :n]))
show("x", x)
show("agrees with solve", np.allclose(x, la.solve(A, b)))

# Q2. Determinant by cofactors (slow!!)
minors = [np.delete(np.delete(A, 0, axis=0), j, axis=1) for j in range(n)]
show("det", sum((-1) ** j * A[0, j] * la.det(minors[j]) for j in range(n)))
show("log |det|", la.slogdet(A).logabsdet)
show("norms", [la.norm(A, o).round(3) for o in (1, 2, np.inf, "fro")])
show("inverse", la.inv(A))
try:
    la.inv([[1, 2], [2, 4]])
except la.LinAlgError as e:
    print("no inverse:", e)
try:
    A @ np.ones(3)
except ValueError:
    print("shapes do not match")

# Q3. Gram-Schmidt and least squares
t = np.arange(6)
y = [1.1, 1.8, 5.2, 9.7, 17.3, 25.9]
V = np.vander(t, 3, increasing=True)
Q = V.astype(np.float64)
for j, q in enumerate(Q.T):
    q -= Q[:, :j] @ (Q[:, :j].T @ q)
    q /= la.norm(q)
show("Q", Q)
show("same as qr up to sign", np.allclose(abs(Q), abs(la.qr(V)[0])))
coef, residual, rank, sv = la.lstsq(V, y, rcond=None)
print(coef, residual, rank, sv, la.pinv(V).dot(y))
parabola = np.poly1d(coef[::-1])
print(parabola)
print(parabola(10).round(3), parabola.deriv().coeffs, np.sort_complex(parabola.roots))

# Q4. Eigenvalues
K = 2 * np.identity(4) - np.eye(4, k=1) - np.diag(np.ones(3), -1)
v = np.array([1.0, 0, 0, 0])
for _ in range(40):
    v = K.dot(v)
    v = v / np.sqrt(v.dot(v))
show("power method", v @ K @ v)
show("eigvalsh", la.eigvalsh(K))
show("characteristic polynomial", np.poly(K))
show("Cholesky factor", la.cholesky(K))
P = np.array([[0.9, 0.075, 0.025], [0.15, 0.8, 0.05], [0.25, 0.25, 0.5]])
w, vecs = la.eig(P.T)
steady = np.real(vecs[:, np.isclose(w, 1)]).flatten()
show("steady state", steady / sum(steady))
show("Fibonacci", la.matrix_power(np.array([[1, 1], [1, 0]]), 50)[0, 1])

# Q5. Conditioning and low rank
for size in (3, 5, 7):
    hilbert = np.fromfunction(lambda i, j: 1 / (i + j + 1), (size, size))
    print(size, f"{la.cond(hilbert):.3e}", la.matrix_rank(hilbert, tol=1e-5))
B = np.block([[K[:2, :2], np.ones((2, 2))], [np.zeros((2, 2)), A[np.ix_([0, 3], [1, 2])]]])
U, s, Vt = la.svd(B)
show("best rank 2", la.multi_dot([U[:, :2], np.diag(s[:2]), Vt[:2]]))
