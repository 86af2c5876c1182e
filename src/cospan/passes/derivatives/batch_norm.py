"""The derivative of a batch norm that trains: one pass over the images for two sums, and one to finish."""

from cospan.frontend.wire import Wire, emit_many
from cospan.ir.rules import Derivative, RuleContext
from cospan.library.basics import flattened, ranked, reshape, sqrt, total
from cospan.library.reductions import average_of
from cospan.ops.rules import summed
from cospan.passes.derivatives.rules import RULES, Tangents


class _Normalisation:
    def __init__(self, ctx: RuleContext[Wire]) -> None:
        self.ctx, self.axes = ctx, (0, *range(2, len(ranked(ctx.x))))
        mean, variance, factor = map(self.by_channel, emit_many("batch_moments", ctx.x))
        # Factors are kept apart from the images, so that no scaled copy of those is written.
        self.centred, self.inverse = ctx.x - mean, 1 / sqrt(variance + float(ctx.op["eps"])) * factor
        self.scale = self.by_channel(ctx.inputs[1]) * self.inverse

    def by_channel(self, vector: Wire) -> Wire:
        return reshape(vector, (*ranked(vector), *[1] * (len(self.axes) - 1)))

    def projected(self, d: Wire) -> Wire:
        """Applies the Jacobian, which is symmetric."""
        times = self.ctx.times
        level, moment = (self.by_channel(average_of(x, self.axes)) for x in (d, times(d, self.centred)))
        slope = times(times(moment, self.inverse), self.inverse)
        return times(d - level - times(slope, self.centred), self.scale)


def _pull(ctx: RuleContext[Wire], d: Wire) -> Tangents:
    norm = _Normalisation(ctx)
    moment, inverse = total(ctx.times(d, norm.centred), norm.axes), flattened(norm.inverse)
    return [norm.projected(d), ctx.times(moment, inverse), total(d, norm.axes)]


def _push(ctx: RuleContext[Wire], tangents: Tangents) -> Wire | None:
    norm, (dx, dweight, dbias) = _Normalisation(ctx), tangents
    return summed(
        (
            None if dx is None else norm.projected(dx),
            None if dweight is None else ctx.times(norm.by_channel(dweight), norm.centred * norm.inverse),
            None if dbias is None else norm.by_channel(dbias),
        )
    )


RULES["own_batch_norm"] = Derivative(_pull, _push)
