"""Runs the node tests of the installed onnx package: `python -m tests.interop.onnx.node_suite [NAME ...]`."""

import sys
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import cospan as cs
from cospan.backends.onnx.boundary import DTYPE_OF_CODE
from cospan.interop.onnx import Backend


def numeric_cases():
    """Those whose inputs and outputs are all tensors of the usual element types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if all(
            value.type.tensor_type.elem_type in DTYPE_OF_CODE
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values
    ]


def outcome(case, **options):
    """ "passed", "refused" or "wrong", and why. Results are compared as the package's own runner does."""
    for inputs, expected in case.data_sets:
        try:
            results = Backend.prepare(case.model, **options).run(_arrays(inputs))
        except cs.CospanError as error:
            return "refused", str(error)
        try:
            Runner.assert_similar_outputs(_arrays(expected), results, case.rtol, case.atol)
        except AssertionError as error:
            return "wrong", str(error)
    return "passed", ""


def outcomes(cases, **options):
    found = defaultdict(dict)
    for case in cases:
        verdict, why = outcome(case, **options)
        found[verdict][case.name] = why
    return found


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--compile"]
    chosen = [case for case in numeric_cases() if not words or any(word in case.name for word in words)]
    found = outcomes(chosen, compile="--compile" in sys.argv)
    for verdict in ("refused", "wrong"):
        for name, why in found[verdict].items():
            print(verdict, name, " ".join(why.split())[:250])
    print({verdict: len(names) for verdict, names in found.items()})
