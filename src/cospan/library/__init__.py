"""Every operation that is not a primitive. Importing this registers them, the rarer ones lazily."""

from cospan.frontend.dispatch import FUNCTIONS
from cospan.ir.op import registry
from cospan.library import (  # noqa: F401
    assignment,
    creation,
    elementary,
    neural,
    pointwise,
    reductions,
    selecting,
    shapes,
    subscripts,
)


def _import_the_rest() -> None:
    from cospan.library import (  # noqa: F401
        edits,
        einsum,
        fft,
        histograms,
        indexing,
        joining,
        linalg,
        losses,
        masks,
        numerical,
        packing,
        products,
        random,
        recurrent,
        resampling,
        scipy,
        sequences,
        sorting,
        special,
        stateful,
        ufunc_methods,
        updates,
        windows,
        writing,
    )


registry.complete = FUNCTIONS.complete = _import_the_rest
