"""A matrix product and a relu on replicated shares, three parties in one process, beside SecretFlow's SPU.

Each call covers sharing the inputs, the protocol and revealing the result, and nobody's compiling.
cospan runs the protocol of separate parties: with its tests of the range, with those that declared ranges
leave, and with none. SPU tests nothing. It pins old versions of JAX and NumPy, so it needs an environment
of its own:

    python -m venv spu && spu/bin/pip install spu setuptools
    COSPAN_SPU_PYTHON=spu/bin/python python -m benchmarks secure-product-64
"""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks.harness import Workload, measure

SHAPES = {"product": [(500, 500)] * 2, "relu": [(100_000,)]}
VARIANTS = {
    "cospan": lambda count: {},
    "cospan with ranges": lambda count: {"ranges": dict.fromkeys(range(count), (-8, 8))},
    "cospan check=False": lambda count: {"check": False},
}


def problem(name, xp):
    """The function in an array namespace, its arguments, and its result."""
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape, "float32") for shape in SHAPES[name]]
    if name == "product":
        return lambda x, y: xp.matmul(x, y), args, args[0] @ args[1]
    return lambda x: xp.maximum(x, 0), args, np.maximum(args[0], 0)


def checked(run, args, wanted):
    figures = measure(lambda: run(*args))
    error = float(np.abs(run(*args) - wanted).max())
    assert error < 0.01, error
    return figures | {"largest error": error}


def in_cospan(name, bits, options):
    """With the fractional bits that SPU has by default."""
    import cospan as cs

    function, args, wanted = problem(name, np)
    trio, dtype = cs.Replicated("a", "b", "c"), cs.fixed64(24, 18) if bits == 64 else cs.fixed128(24, 26)
    inputs = ["a", "b"][: len(args)]
    secret = cs.mpc.protect(function, inputs=inputs, output="c", on=trio, dtype=dtype, **options(len(args)))
    protocol = cs.mpc.lower(secret, *args)
    return checked(protocol, args, wanted) | {"rounds": protocol.cost.rounds, "bytes": protocol.cost.bytes}


def in_spu(name, bits):
    import jax.numpy as jnp
    from spu import libspu
    from spu.utils import simulation

    function, args, wanted = problem(name, jnp)
    parties = simulation.Simulator.simple(3, libspu.ProtocolKind.ABY3, getattr(libspu.FieldType, f"FM{bits}"))
    compiled = []

    def keeping(executable, *arrays):
        compiled.append(executable)
        return parties(executable, *arrays)

    simulation.sim_jax(keeping, function)(*args)  # It would compile again in every call.
    return checked(lambda *arrays: parties(compiled[0], *arrays)[0], args, wanted)


def secure(name, bits, peer):
    if peer in VARIANTS:
        return in_cospan(name, bits, VARIANTS[peer])
    if "COSPAN_SPU_PYTHON" not in os.environ:
        sys.exit("set COSPAN_SPU_PYTHON to a Python that has spu; see benchmarks/workloads/secure.py")
    command = [os.environ["COSPAN_SPU_PYTHON"], "-m", __name__, name, str(bits)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


WORKLOADS = {
    f"secure-{name}-{bits}": Workload(partial(secure, name, bits), ["spu"], list(VARIANTS))
    for name in SHAPES
    for bits in (64, 128)
}

if __name__ == "__main__":
    print(json.dumps(in_spu(sys.argv[1], int(sys.argv[2]))))
