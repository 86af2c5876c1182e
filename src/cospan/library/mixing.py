"""Which operands of the library's definitions a promotion rule sees. Indices, masks and seeds never mix."""

from cospan.frontend.promotion import EVERY_PORT, MIXED_PORTS

_MIX_ALL = """
    batch_norm corrcoef cov digitize group_norm gru lstm polyval trapezoid
    allclose array_equal clip column_stack conv1d conv2d conv3d convolve correlate cross divmod dot dstack
    einsum float_power fmax fmin fmod heaviside hstack hypot inner interp isclose isin kron layer_norm
    linear linspace logaddexp logaddexp2 copysign matvec outer rms_norm rotary searchsorted stack tensordot
    vdot vecdot vecmat vstack weighted_average
"""

MIXED_PORTS.update(
    dict.fromkeys(_MIX_ALL.split(), EVERY_PORT), attention=slice(0, 3), select=slice(0, None, 2)
)
