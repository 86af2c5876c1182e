"""Forty everyday array programs, in code that NumPy, JAX and cospan all run as it stands.

A parameter's annotation says how to draw the argument, and gives its dtype and shape. Letters are sizes.
"""

# ruff: noqa: F722 (the annotations are not types)

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DRAWS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.uniform(0.5, 1.5, shape),
    "rising": lambda rng, shape: np.sort(rng.standard_normal(shape)),
    "bits": lambda rng, shape: rng.integers(0, 2, shape),
    "labels": lambda rng, shape: rng.integers(0, 10, shape),
    "bytes": lambda rng, shape: rng.integers(0, 256, shape),
    "keys": lambda rng, shape: rng.integers(0, 100_000, shape),
}


class Program(NamedTuple):
    function: Callable
    sizes: dict[str, int]

    def types(self, sizes):
        """Each argument's way of drawing, dtype and shape. A size that is not given stays a name."""
        for text in self.function.__annotations__.values():
            draw, dtype, shape = re.fullmatch(r"(\w+) (\w+)\[(.*)\]", text).groups()
            names = shape.split(", ")
            yield draw, dtype, tuple(int(size) if size.isdigit() else sizes.get(size, size) for size in names)

    def arguments(self, sizes):
        rng = np.random.default_rng(0)
        return [
            _DRAWS[draw](rng, shape).astype(f"{dtype[0]}{int(dtype[1:]) // 8}")
            for draw, dtype, shape in self.types(sizes)
        ]

    def compiled(self, sizes):
        import cospan as cs

        types = [
            getattr(cs, dtype)[
                tuple(cs.Dim(size, min=8) if isinstance(size, str) else size for size in shape)
            ]
            for _, dtype, shape in self.types(sizes)
        ]
        return cs.trace(self.function, *types).compile(*types)


PROGRAMS = {}


def program(**sizes):
    def add(function):
        PROGRAMS[function.__name__] = Program(function, sizes)
        return function

    return add


# Grids


def _laplacian(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


@program(h=512, w=512)
def gray_scott(u: "positive f64[h, w]", v: "positive f64[h, w]"):
    for _ in range(8):
        reaction = 0.1 * u * v * v
        u, v = (
            u + 0.16 * _laplacian(u) - reaction + 0.04 * (1 - u),
            v + 0.08 * _laplacian(v) + reaction - v / 8,
        )
    return u, v


@program(h=1000, w=1000)
def life(board: "bits u8[h, w]"):
    for _ in range(4):
        around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        board = ((around == 3) | ((board == 1) & (around == 2))).astype(np.uint8)
    return board


@program(n=500_000)
def wave(u: "normal f32[n]", before: "normal f32[n]"):
    for _ in range(10):
        u, before = 2 * u - before + 0.25 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)), u
    return u


@program(h=1000, w=1000)
def jacobi(u: "normal f64[h, w]"):
    for _ in range(6):
        u = np.pad(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]), 1)
    return u


@program(n=100)
def heat_3d(u: "normal f32[n, n, n]"):
    return u + 0.1 * (sum(np.roll(u, by, axis) for axis in range(3) for by in (1, -1)) - 6 * u)


@program(h=1080, w=1920)
def sobel(image: "positive f32[h, w]"):
    p = np.pad(image, 1, mode="edge")
    down, across = p[:-2] + 2 * p[1:-1] + p[2:], p[:, :-2] + 2 * p[:, 1:-1] + p[:, 2:]
    return np.sqrt((down[:, 2:] - down[:, :-2]) ** 2 + (across[2:] - across[:-2]) ** 2)


# Images and signals


@program(h=1080, w=1920)
def greyscale(image: "bytes u8[h, w, 3]"):
    x = image.astype(np.float32) / 255
    return np.sqrt(0.299 * x[..., 0] + 0.587 * x[..., 1] + 0.114 * x[..., 2])


@program(n=32)
def normalise_images(images: "positive f32[n, 128, 128, 3]"):
    centred = images - images.mean(axis=(0, 1, 2))
    return (centred / images.std(axis=(0, 1, 2))).transpose(0, 3, 1, 2)


@program(n=16)
def pooling(x: "normal f32[n, 512, 512]"):
    return x.reshape(-1, 256, 2, 256, 2).max(axis=(2, 4))


@program(n=1_000_000)
def long_filter(signal: "normal f32[n]", taps: "normal f32[129]"):
    return np.convolve(signal, taps, mode="same")


@program(n=50_000)
def matched_filter(signal: "normal f64[n]", pulse: "normal f64[1000]"):
    return np.correlate(signal, pulse, mode="valid")


@program(n=2_000_000)
def moving_average(x: "normal f64[n]"):
    totals = np.cumsum(x)
    return (totals[5:] - totals[:-5]) / 5


@program(n=2000, t=1000)
def drawdown(returns: "normal f64[t, n]"):
    wealth = np.cumprod(1 + 0.01 * returns, axis=0)
    return (1 - wealth / wealth.max(axis=0)).max(axis=0)


# Order


@program(n=1_000_000)
def long_sort(x: "normal f32[n]"):
    return np.sort(x)


@program(n=500_000)
def rank_order(x: "normal f64[n]"):
    return np.argsort(x)


@program(n=4000, m=250)
def row_medians(x: "normal f64[n, m]"):
    return np.median(x, axis=1)


@program(n=1_000_000)
def winsorise(x: "normal f64[n]"):
    return np.clip(x, np.percentile(x, 5), np.percentile(x, 95))


@program(n=100_000, m=500_000)
def binary_search(table: "rising f64[n]", wanted: "normal f64[m]"):
    return np.searchsorted(table, wanted)


@program(n=1000, m=500_000)
def interpolate(x: "normal f64[m]", knots: "rising f64[n]", values: "normal f64[n]"):
    return np.interp(x, knots, values)


@program(n=5000, m=200)
def nearest_neighbours(points: "normal f64[n, 8]", queries: "normal f64[m, 8]"):
    return np.argsort(((queries[:, None] - points) ** 2).sum(axis=-1), axis=1)[:, :5]


# Counting and looking up


@program(n=2_000_000)
def histogram(x: "normal f64[n]"):
    return np.histogram(x, bins=64, range=(-4, 4))[0]


@program(n=20_000)
def embedding_bags(table: "normal f32[100000, 32]", keys: "keys i64[n, 20]"):
    return table[keys].mean(axis=1)


@program(n=2_000_000)
def hashing(keys: "keys u32[n]"):
    h = (keys ^ (keys >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return (h ^ (h >> 16)) % 1009


# Statistics and learning


@program(n=50_000, k=16, d=8)
def centroid_distances(points: "normal f32[n, d]", centroids: "normal f32[k, d]"):
    return ((points[:, None] - centroids) ** 2).sum(axis=-1).argmin(axis=1)


@program(n=100_000, d=20)
def standardise(x: "normal f64[n, d]"):
    return (x - x.mean(axis=0)) / x.std(axis=0)


@program(n=200_000, d=12)
def covariance(x: "normal f64[n, d]"):
    centred = x - x.mean(axis=0)
    return centred.T @ centred / x.shape[0]


@program(n=500_000)
def rotate_points(points: "normal f32[n, 3]", rotation: "normal f32[3, 3]", shift: "normal f32[3]"):
    return points @ rotation.T + shift


@program(n=200_000, d=32)
def project(x: "normal f32[n, d]", basis: "normal f32[d, 4]"):
    return x @ basis


@program(n=4000, m=2000)
def normal_equations(a: "normal f64[n, m]", x: "normal f64[m]"):
    return a.T @ (a @ x)


@program(n=3000)
def both_sides(a: "normal f32[n, n]", p: "normal f32[n]", r: "normal f32[n]"):
    return a @ p, r @ a


@program(n=100_000, d=50)
def logistic_gradient(x: "normal f32[n, d]", y: "bits f32[n]", w: "normal f32[d]"):
    return x.T @ (1 / (1 + np.exp(-(x @ w))) - y) / x.shape[0]


@program(n=1500)
def power_iteration(a: "positive f64[n, n]", v: "positive f64[n]"):
    for _ in range(6):
        v = a @ v
        v = v / np.linalg.norm(v)
    return v


@program(n=100_000)
def cross_entropy(logits: "normal f32[n, 10]", labels: "labels i64[n]"):
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -np.take_along_axis(logs, labels[:, None], axis=1).mean()


@program(n=2000, m=2000)
def kernel_density(samples: "normal f64[n]", grid: "normal f64[m]"):
    return np.exp(-0.5 * ((grid[:, None] - samples) / 0.3) ** 2).mean(axis=1)


@program(n=2_000_000)
def correlation(x: "normal f64[n]", y: "normal f64[n]"):
    x, y = x - x.mean(), y - y.mean()
    return (x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum())


@program(n=1_000_000)
def adam(w: "normal f32[n]", g: "normal f32[n]", m: "normal f32[n]", v: "positive f32[n]"):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return w - 1e-3 * m / (np.sqrt(v) + 1e-8), m, v


# Science


@program(n=1000)
def gravity(place: "normal f64[n, 3]", mass: "positive f64[n]"):
    apart = place - place[:, None]
    squared = (apart * apart).sum(axis=-1) + 1e-3
    return (apart * (mass / (squared * np.sqrt(squared)))[..., None]).sum(axis=1)


@program(n=500_000)
def haversine(latitude: "normal f64[n]", longitude: "normal f64[n]"):
    a = np.sin(latitude / 2) ** 2 + np.cos(latitude) * np.sin(longitude / 2) ** 2
    return 12742 * np.arcsin(np.sqrt(np.clip(a, 0, 1)))


@program(n=300)
def min_plus(d: "positive f32[n, n]"):
    return (d[:, :, None] + d).min(axis=1)


@program(n=2000)
def symmetrise(a: "normal f32[n, n]"):
    return (a + a.T) / 2
