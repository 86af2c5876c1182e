"""What the name of an operation means in each version of the format.

In version 1, any name but those below is a user's primitive, whatever operations have been added since.
In version 2 a plain name is always ours, and a user's is written with its namespace: `"user.solve"`.
"""

from collections.abc import Iterable

from cospan.ir.op import USER

VERSION = 2

_VOCABULARY = """
absolute accumulate adamw add all allclose any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh
argmax argmin argpartition argsort argsort_descending array_equal assigned atleast attention avg_pool1d
avg_pool2d avg_pool3d batch_norm bernoulli binary_cross_entropy_with_logits bitcast bitwise_and bitwise_or
bitwise_xor box broadcast_arrays broadcast_to call cast cast_same_kind categorical cbrt ceil
central_difference chain_product chain_quotient clip clip_by_norm clip_by_value column_stack concatenate cond
conjugate constant conv1d conv2d conv3d convert_like convolve copy copysign corrcoef correlate cos cosh
count_nonzero cov cross cross_entropy cumprod cumsum custom_jvp custom_vjp deferred deg2rad delete diag
diagonal diff digitize divide divmod dot dropout dstack dtype dtype_of dynamic_slice edge_like einsum
element_count elu equal erf exp exp2 expand_dims expm1 eye fabs field flip float_power floor floor_divide fmax
fmin fmod fold_seed full full_like gather gelu getitem grad greater greater_equal group_norm gru guard
heaviside hstack huber_loss hypot inner integers interp invert isclose isfinite isin isinf isnan isneginf
isposinf jvp key_stream kron l1_loss layer_norm leaky_relu left_shift less less_equal linear linspace load log
log10 log1p log2 log_softmax logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logsumexp
lstm matmul matrix_power matrix_transpose matvec max max_pool1d max_pool2d max_pool3d maximum mean median
merge_heads meshgrid min minimum modf move moveaxis mse_loss multiply multiply_high nan_to_num nancumprod
nancumsum nanmax nanmean nanmin nanprod nanstd nansum nanvar nat negative norm normal not_equal one_hot ones
ones_like open_params outer outer_left owned pack pad partition percentile permutation polyval positions
positive power prod ptp quantile rad2deg random_bits range receive reciprocal record relu remainder repeat
require reshape reveal right_shift rint rms_norm roll root_of_sum rot90 rotary round rsqrt scalar scan scatter
searchsorted select send setitem sgd shape_of sigmoid sign signbit silu sin sinc sinh size size_of slice
sliding_window_view softmax softmax_cross_entropy softplus sort split split_heads sqrt square squeeze stack
std stop_gradient subtract sum swapaxes take take_along_axis tan tanh tensordot tile top_k trace transpose
trapezoid tri tril triu trunc uniform unpack unravel_index update_slice value_and_grad vander var vdot vecdot
vecmat vector_norm vjp vjp_backward vjp_forward vmap vstack weighted_average where while_loop with_field zeros
zeros_like
"""
_IN_VERSION_1 = frozenset(_VOCABULARY.split())


def kind_of(name: str, version: int) -> str:
    return name if version > 1 or name in _IN_VERSION_1 else USER + name


def name_of(kind: str, version: int) -> str:
    return kind if version > 1 else kind.removeprefix(USER)


def oldest_version(kinds: Iterable[str]) -> int:
    """The first that can name them all, so that as many releases as possible read the text."""
    return 1 if all(kind_of(name_of(kind, 1), 1) == kind for kind in kinds) else VERSION
