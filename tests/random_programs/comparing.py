"""Whether results are NumPy's, as far as the order of sums and the last places allow."""

import numpy as np

from tests.random_programs.program import shown
from tests.random_programs.reference import Unspecified, is_float

_SAMPLES = (4, 12, 48, 400)


def difference(program, args, results, inexact=()):
    """How results are further from NumPy's than rounding can explain, or None."""
    results = [np.asarray(result) for result in (results if isinstance(results, tuple) else (results,))]
    expected = program.expected(args)
    if (found := [(x.dtype, x.shape) for x in results]) != (wanted := [(x.dtype, x.shape) for x in expected]):
        return f"gives {found}, but NumPy gives {wanted}"
    # Blurred runs are made only when they are needed, and most differences need a few.
    samples, random = [expected], np.random.default_rng(0)
    for count in (0, *_SAMPLES):
        for _ in range(count):
            try:
                samples.append(program.expected(args, random, inexact))
            except (Unspecified, ValueError, IndexError):
                continue
        strays = [~within(result, np.stack(legal)) for result, legal in zip(results, zip(*samples))]
        if not any(stray.any() for stray in strays):
            return None
    name, stray, got, want = next(
        row for row in zip(program.outputs, strays, results, expected) if row[1].any()
    )
    places = np.argwhere(stray)[:6].tolist()
    return f"{name} at {places} is {shown(got[stray])}, but NumPy gives {shown(want[stray])}"


def within(result, legal):
    """Element by element: whether the result is a legal one, or as near to them as they are apart."""
    if not is_float(result.dtype):
        return (result == legal[0]) | (legal != legal[0]).any(axis=0)
    with np.errstate(all="ignore"):
        result, legal = result.astype("f8"), legal.astype("f8")
        among = ((legal == result) & (np.signbit(legal) == np.signbit(result))) | (
            np.isnan(legal) & np.isnan(result)
        )
        low, high = np.fmin.reduce(legal), np.fmax.reduce(legal)
        near = (low < high) & (low - (high - low) <= result) & (result <= high + (high - low))
        return among.any(axis=0) | near
