"""Contracting one tensor network again and again, and its gradient. Every peer has the same order."""

from functools import cache, reduce
from operator import matmul

import numpy as np

from benchmarks.harness import Workload, measure

SIDE = 6
QUBITS, DEPTH = 20, 4


def _grid(rng, bond):
    """A tensor at each site, with a bond to each neighbour."""
    import cospan as cs

    d, arrays = cs.Id(0), {}
    for row in range(SIDE):
        for column in range(SIDE):
            up, left, down, right = row > 0, column > 0, row < SIDE - 1, column < SIDE - 1
            site = cs.Box(f"site {row} {column}", left + up, down + right)
            arrays[site] = rng.random([bond] * (site.inputs + site.outputs)) * 2 / bond**2
            before = column * down
            d >>= cs.Id(before) @ site @ cs.Id(d.outputs - before - site.inputs)
    return d, arrays


def _circuit(rng, closed):
    """Brickwork of random two-qubit gates: the whole state, or one amplitude."""
    import cospan as cs

    zero = cs.Box("zero", 0, 1)
    zeros = reduce(matmul, [zero] * QUBITS)
    d, arrays = zeros, {zero: np.array([1, 0], complex)}
    for layer in range(DEPTH):
        for qubit in range(layer % 2, QUBITS - 1, 2):
            gate = cs.Box(f"gate {layer} {qubit}", 2, 2)
            arrays[gate] = np.linalg.qr(rng.normal(size=(4, 4, 2)) @ [1, 1j]).Q.reshape(2, 2, 2, 2)
            d >>= cs.Id(qubit) @ gate @ cs.Id(QUBITS - qubit - 2)
    if closed:
        end = cs.Box("end", 1, 0)
        d, arrays[end] = d >> reduce(matmul, [end] * QUBITS), arrays[zero]
    return d, arrays


_NETWORKS = {
    "grid2": lambda rng: _grid(rng, 2),
    "grid4": lambda rng: _grid(rng, 4),
    "amplitude": lambda rng: _circuit(rng, closed=True),
    "state": lambda rng: _circuit(rng, closed=False),
}


def _prepared(name):
    """The arrays, and the contraction as a function of them for opt_einsum and for cospan."""
    import opt_einsum

    import cospan as cs

    d, arrays = _NETWORKS[name](np.random.default_rng(0))
    graph, places = d.graph, {box.name: place for place, box in enumerate(arrays)}
    terms = [box.inputs + box.outputs for box in graph.boxes]
    *letters, result = ["".join(map(opt_einsum.get_symbol, term)) for term in (*terms, graph.outputs)]
    values, ports = list(arrays.values()), [places[box.name] for box in d.boxes]
    arguments = f"{','.join(letters)}->{result}", *(values[port].shape for port in ports)
    path, _ = opt_einsum.contract_path(*arguments, shapes=True, optimize="greedy")
    expression = opt_einsum.contract_expression(*arguments, optimize=path)
    return (
        values,
        lambda values: expression(*(values[port] for port in ports)),
        lambda values: cs.contract(d, dict(zip(arrays, values)), order=path),
    )


def _compiled(function, values, transform=lambda diagram: diagram):
    import cospan as cs

    record = {f"x{place}": value for place, value in enumerate(values)}
    diagram = transform(cs.trace(lambda wires: function([wires[name] for name in record])))
    fast = cache(lambda: diagram.compile(record))
    return lambda: fast()(record)


def contraction(name, peer):
    values, theirs, ours = _prepared(name)
    calls = {
        "opt_einsum": lambda: theirs(values),
        "cospan, not compiled": lambda: ours(values),
        "cospan": _compiled(ours, values),
    }
    return measure(
        calls[peer], check=lambda found: np.testing.assert_allclose(found, theirs(values), 1e-9, 1e-15)
    )


def gradient(name, peer):
    """Of the value, or of an amplitude's probability. It is checked along one direction, by differences."""
    values, theirs, ours = _prepared(name)

    def real(z):
        return z if name.startswith("grid") else (z * z.conj()).real

    if peer == "jax.jit":
        import jax

        jax.config.update("jax_enable_x64", True)
        fast, on_device = jax.jit(jax.grad(lambda xs: real(theirs(xs)))), jax.device_put(values)
        call = lambda: jax.block_until_ready(fast(on_device))  # noqa: E731
    else:
        import cospan as cs

        call = _compiled(lambda wires: real(ours(wires)), values, cs.grad)

    def check(found):
        ahead, behind = (real(theirs([*values[:5], values[5] + step, *values[6:]])) for step in (1e-6, -1e-6))
        slope = np.sum(found[5 if peer == "jax.jit" else "x5"]).real
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)

    return measure(call, check=check)


WORKLOADS = {
    f"contract_{name}": Workload(
        lambda peer, name=name: contraction(name, peer), ["opt_einsum"], ["cospan", "cospan, not compiled"]
    )
    for name in _NETWORKS
} | {
    f"contract_{name}_gradient": Workload(
        lambda peer, name=name: gradient(name, peer), ["jax.jit"], first_against="jax.jit"
    )
    for name in ("grid2", "grid4", "amplitude")
}
