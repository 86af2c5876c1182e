"""Which memory each stage of a kernel fetches for the others, so that arithmetic hides the wait for it."""

from cospan.backends.llvm.kernel_ir import cost
from cospan.backends.llvm.scheduling.kernels import Kernel, tile_extent, tile_origin
from cospan.backends.llvm.views import View
from cospan.types.dims import substitute

_MAX_FETCHED = 3


def fetched_ahead(kernel: Kernel) -> list[list[View]]:
    """For each stage, views with its shape: those of a later stage, or of an earlier one in the next tile."""
    stages = kernel.stages
    fetched: list[list[View]] = [[] for _ in stages]
    if not kernel.outer:
        return fetched
    origin, extent = tile_origin(len(kernel.outer) - 1), tile_extent(len(kernel.outer) - 1)
    seen = set()
    for user, stage in enumerate(stages):
        hosts = [
            host
            for host, other in enumerate(stages)
            if host != user and other.shape == stage.shape and not other.product
        ]
        for view in () if stage.product else stage.views:
            if not _is_streamed(view) or view.buffer in seen:
                continue
            seen.add(view.buffer)
            following = substitute(view.offset, {str(origin): origin + extent})
            free = [host for host in hosts if len(fetched[host]) < _MAX_FETCHED]
            if free and following != view.offset:
                host = max(free, key=lambda host: cost(stages[host].code) / (1 + len(fetched[host])))
                fetched[host].append(view if host < user else view._replace(offset=following))
    return fetched


def _is_streamed(view: View) -> bool:
    is_operand = view.buffer is not None and view.buffer.role == "operand"
    return is_operand and not view.indirect and view.strides[-1:] == (1,)
