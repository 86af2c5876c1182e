"""The operations that users reach as `cs.add`, `cs.relu` and so on. scripts/stubs.py writes their stub."""

from cospan.api.operation import Operation

_BY_TOPIC = {
    "arithmetic": """
        add subtract multiply divide floor_divide remainder fmod divmod power float_power negative positive
        abs absolute sign square reciprocal maximum minimum fmax fmin clip copysign nextafter""",
    "rounding": "floor ceil trunc rint round",
    "elementary functions": """
        sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp hypot erf sin cos tan arcsin arccos
        arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh""",
    "comparisons, logic and bits": """
        equal not_equal less less_equal greater greater_equal isnan isinf isfinite isclose signbit
        nan_to_num where logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
        invert left_shift right_shift multiply_high cast astype bitcast view dequantize""",
    "reductions": """
        sum prod max min argmax argmin mean var std any all count_nonzero cumsum cumprod norm median
        quantile""",
    "sorting": "sort argsort top_k searchsorted",
    "products": "matmul dot outer tensordot einsum",
    "shapes": """
        reshape ravel transpose matrix_transpose swapaxes moveaxis expand_dims squeeze broadcast_to flip""",
    "joining and splitting": "concatenate stack split tile repeat roll pad diff",
    "indexing": """
        getitem slice dynamic_slice update_slice gather scatter take take_along_axis one_hot diagonal diag
        tril triu""",
    "new arrays": "constant zeros ones full zeros_like ones_like full_like arange linspace eye tri meshgrid",
    "Nats, Shapes, Dtypes and records": "nat shape_of dtype_of size_of pack unpack record field with_field",
    "neural networks": """
        relu leaky_relu elu softplus sigmoid silu gelu softmax log_softmax logsumexp layer_norm rms_norm
        group_norm batch_norm linear attention split_heads merge_heads positions rotary conv1d conv2d conv3d
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d conv_transpose1d conv_transpose2d
        conv_transpose3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d interpolate""",
    "random draws": "fold_seed random_bits uniform normal integers bernoulli permutation categorical dropout",
}

__all__ = [name for names in _BY_TOPIC.values() for name in names.split()]
globals().update({name: Operation(name) for name in __all__})
