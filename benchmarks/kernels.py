"""Kernels in plain NumPy, as scientists write them. Each comes with its arguments at any scale."""

import math

import numpy as np

KERNELS = {}
"""By name: the function, what makes its arguments from a generator and a size, and the benchmark's size."""


def kernel(size, arguments):
    def register(function):
        KERNELS[function.__name__] = function, arguments, size
        return function

    return register


def definite(rng, n):
    a = rng.random((n, n))
    return a @ a.T + n * np.eye(n)


@kernel(1000, lambda rng, n: (definite(rng, n), np.zeros(n), rng.random(n)))
def solve_lower(L, x, b):
    for i in range(len(x)):
        x[i] = (b[i] - L[i, :i] @ x[:i]) / L[i, i]


@kernel(1000, lambda rng, n: (definite(rng, n), rng.random(n)))
def solve_upper(U, b):
    n = len(b)
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - np.dot(U[i, i + 1 :], x[i + 1 :])) / U[i, i]
    return x


@kernel(300, lambda rng, n: (definite(rng, n),))
def cholesky(A):
    n = A.shape[0]
    L = np.zeros_like(A)
    for i in range(n):
        for j in range(i + 1):
            s = A[i, j] - np.dot(L[i, :j], L[j, :j])
            if i == j:
                if s <= 0:
                    raise ValueError("not positive definite")
                L[i, j] = math.sqrt(s)
            else:
                L[i, j] = s / L[j, j]
    return L


@kernel(300, lambda rng, n: (rng.random((n, n)),))
def lu(A):
    n = len(A)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            row = A[k].copy()
            A[k] = A[p]
            A[p] = row
            order[k], order[p] = order[p], order[k]
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])
    return order


@kernel(200, lambda rng, n: (rng.random((2 * n, n)),))
def gram_schmidt(A):
    m, n = A.shape
    Q, R = np.zeros((m, n)), np.zeros((n, n))
    for k in range(n):
        R[k, k] = np.sqrt(np.sum(A[:, k] ** 2))
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, n):
            R[k, j] = np.sum(Q[:, k] * A[:, j])
            A[:, j] -= Q[:, k] * R[k, j]
    return Q, R


@kernel(200_000, lambda rng, n: (rng.random(n), 4 + rng.random(n), rng.random(n), rng.random(n)))
def thomas(a, b, c, d):
    n = len(d)
    for i in range(1, n):
        w = a[i] / b[i - 1]
        b[i] -= w * c[i - 1]
        d[i] -= w * d[i - 1]
    x = np.empty(n)
    x[-1] = d[-1] / b[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (d[i] - c[i] * x[i + 1]) / b[i]
    return x


@kernel(300, lambda rng, n: (rng.random((n, n)), rng.random((n, n)), 20))
def jacobi(A, B, steps):
    for _ in range(steps):
        B[1:-1, 1:-1] = 0.25 * (A[1:-1, :-2] + A[1:-1, 2:] + A[2:, 1:-1] + A[:-2, 1:-1])
        A[1:-1, 1:-1] = 0.25 * (B[1:-1, :-2] + B[1:-1, 2:] + B[2:, 1:-1] + B[:-2, 1:-1])


@kernel(20_000, lambda rng, n: (rng.random(n), 0.2, 200))
def heat(u, r, steps):
    new = u.copy()
    for _ in range(steps):
        new[1:-1] = u[1:-1] + r * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, new = new, u
    return u


@kernel(300, lambda rng, n: (rng.random((n, n)), 0.1, 30))
def wave(u, c, steps):
    before = u.copy()
    for _ in range(steps):
        after = np.zeros_like(u)
        bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        after[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + c * bend
        before, u = u, after
    return u


@kernel(20_000, lambda rng, n: (rng.random(n), 0.01, 0.1, 100))
def burgers(u, dt, nu, steps):
    for _ in range(steps):
        un = u.copy()
        for i in range(1, len(u) - 1):
            u[i] = un[i] - un[i] * dt * (un[i] - un[i - 1]) + nu * (un[i + 1] - 2 * un[i] + un[i - 1])


@kernel(200, lambda rng, n: (rng.random((n, n)), 10))
def gauss_seidel(u, sweeps):
    n, m = u.shape
    for _ in range(sweeps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@kernel(100, lambda rng, n: (rng.random((n, n)), rng.random((n, n)), 1.5, 1e-3))
def relaxation(u, f, omega, tolerance):
    sweeps, change = 0, 1.0
    while change > tolerance and sweeps < 50:
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                step = omega * (
                    (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j]) / 4 - u[i, j]
                )
                u[i, j] += step
                change = max(change, abs(step))
        sweeps += 1
    return sweeps


@kernel(600, lambda rng, n: (rng.integers(0, 4, n), rng.integers(0, 4, n + 3)))
def edit_distance(a, b):
    D = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
    D[:, 0] = np.arange(len(a) + 1)
    D[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            D[i, j] = min(D[i - 1, j] + 1, D[i, j - 1] + 1, D[i - 1, j - 1] + cost)
    return D[-1, -1]


@kernel(200, lambda rng, n: (rng.integers(1, 20, n), rng.random(n), 10 * n))
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for w in range(capacity, weights[i] - 1, -1):
            best[w] = max(best[w], best[w - weights[i]] + values[i])
    return best[capacity]


@kernel(80, lambda rng, n: (rng.random((n, n)),))
def floyd_warshall(D):
    n = len(D)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if D[i, k] + D[k, j] < D[i, j]:
                    D[i, j] = D[i, k] + D[k, j]


@kernel(1000, lambda rng, n: (rng.random((16, 16)), rng.random((16, 5)), rng.integers(0, 5, n)))
def viterbi(moves, emits, seen):
    T, K = len(seen), len(moves)
    score, back = np.zeros((T, K)), np.zeros((T, K), np.int64)
    score[0] = emits[:, seen[0]]
    for t in range(1, T):
        for k in range(K):
            ways = score[t - 1] + moves[:, k]
            back[t, k] = np.argmax(ways)
            score[t, k] = ways[back[t, k]] + emits[k, seen[t]]
    path = np.zeros(T, np.int64)
    path[-1] = np.argmax(score[-1])
    for t in range(T - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path


def sparse(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 16, n))])
    return starts, rng.integers(0, n, starts[-1]), rng.random(starts[-1]), rng.random(n)


@kernel(50_000, sparse)
def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


@kernel(400, lambda rng, n: (definite(rng, n), rng.random(n)))
def conjugate_gradient(A, b):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    old = r @ r
    for _ in range(len(b)):
        Ap = A @ p
        alpha = old / (p @ Ap)
        x += alpha * p
        r -= alpha * Ap
        new = r @ r
        if np.sqrt(new) < 1e-12:
            break
        p = r + (new / old) * p
        old = new
    return x


@kernel(200, lambda rng, n: (rng.random((n, 3)), rng.random((n, 3)), rng.random(n), 0.01, 2))
def n_body(position, velocity, mass, dt, steps):
    n = len(mass)
    for _ in range(steps):
        for i in range(n):
            for j in range(n):
                if i == j:
                    continue
                d = position[j] - position[i]
                r2 = np.sum(d * d) + 0.01
                velocity[i] += dt * mass[j] * d / (r2 * math.sqrt(r2))
        position += dt * velocity


@kernel(400, lambda rng, n: (rng.random((n, 3)) * n,))
def lennard_jones(x):
    energy = 0.0
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            r2 = (x[i, 0] - x[j, 0]) ** 2 + (x[i, 1] - x[j, 1]) ** 2 + (x[i, 2] - x[j, 2]) ** 2
            s6 = 1.0 / (r2 * r2 * r2)
            energy += 4 * (s6 * s6 - s6)
    return energy


def escape(cx, cy, limit):
    x = y = 0.0
    for k in range(limit):
        if x * x + y * y > 4.0:
            return k
        x, y = x * x - y * y + cx, 2 * x * y + cy
    return limit


@kernel(150, lambda rng, n: (n, n + 1, 50))
def mandelbrot(height, width, limit):
    counts = np.zeros((height, width), np.int64)
    for i in range(height):
        for j in range(width):
            counts[i, j] = escape(-2.0 + 3.0 * j / width, -1.5 + 3.0 * i / height, limit)
    return counts


@kernel(100_000, lambda rng, n: (rng.integers(0, 256, n).astype(np.uint8),))
def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


@kernel(500_000, lambda rng, n: (rng.normal(size=n), 32, -3.0, 3.0))
def histogram(x, bins, low, high):
    counts = np.zeros(bins, np.int64)
    for value in x:
        if low <= value < high:
            counts[int((value - low) / (high - low) * bins)] += 1
    return counts


@kernel(20_000, lambda rng, n: (rng.random((n, 4)), rng.random((8, 4))))
def k_means_step(points, centres):
    sums, counts = np.zeros_like(centres), np.zeros(len(centres))
    for i in range(len(points)):
        nearest, least = 0, np.inf
        for k in range(len(centres)):
            distance = np.sum((points[i] - centres[k]) ** 2)
            if distance < least:
                nearest, least = k, distance
        sums[nearest] += points[i]
        counts[nearest] += 1
    return sums / np.maximum(counts, 1).reshape(-1, 1)


@kernel(256, lambda rng, n: (rng.random((n, n)),))
def poisson_fft(f):
    n, m = f.shape
    kx, ky = 2 * np.cos(2 * np.pi * np.arange(n) / n), 2 * np.cos(2 * np.pi * np.arange(m) / m)
    symbol = kx.reshape(-1, 1) + ky - 4
    symbol[0, 0] = 1.0
    spectrum = np.fft.fft2(f) / symbol
    spectrum[0, 0] = 0
    return np.fft.ifft2(spectrum).real


@kernel(150, lambda rng, n: (rng.random((n + 4, n + 4)), rng.random((5, 5))))
def convolve(image, weights):
    h, w = weights.shape
    out = np.zeros((image.shape[0] - h + 1, image.shape[1] - w + 1))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for a in range(h):
                for b in range(w):
                    total += image[i + a, j + b] * weights[a, b]
            out[i, j] = total
    return out


@kernel(1000, lambda rng, n: (rng.random(n),))
def insertion_sort(a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key


@kernel(300_000, lambda rng, n: (n,))
def sieve(n):
    is_prime = np.ones(n + 1, np.bool_)
    is_prime[:2] = False
    for p in range(2, n + 1):
        if is_prime[p]:
            for multiple in range(p * p, n + 1, p):
                is_prime[multiple] = False
    return is_prime.sum()


def lorenz(y):
    return np.array([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


@kernel(10_000, lambda rng, n: (rng.random(3), 1 / n, n))
def runge_kutta(y, dt, steps):
    path = np.empty((steps, 3))
    for t in range(steps):
        k1 = lorenz(y)
        k2 = lorenz(y + dt / 2 * k1)
        k3 = lorenz(y + dt / 2 * k2)
        k4 = lorenz(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[t] = y
    return path


@kernel(200, lambda rng, n: (rng.choice([-1, 1], (n, n)), rng.random((n, n)), 0.4))
def ising_sweep(spins, draws, beta):
    n, m = spins.shape
    for i in range(n):
        for j in range(m):
            around = spins[(i + 1) % n, j] + spins[i - 1, j] + spins[i, (j + 1) % m] + spins[i, j - 1]
            cost = 2 * spins[i, j] * around
            if cost <= 0 or draws[i, j] < math.exp(-beta * cost):
                spins[i, j] = -spins[i, j]
