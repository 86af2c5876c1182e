"""What a call of NumPy's does besides computing: how it reads dtypes, what it writes, and what it aliases."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.frontend import aliasing
from cospan.frontend.building import is_tracing
from cospan.frontend.dispatch import NumpyFunction
from cospan.frontend.tracer import current
from cospan.frontend.wire import Wire, attribute, emit, has_wires, lift
from cospan.support.errors import TraceError
from cospan.types.tensors import DType, TensorType, as_dtype


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UFUNCS = frozenset(name for name, value in vars(np).items() if isinstance(value, np.ufunc))
_TOTALS = _names(
    "sum prod cumsum cumprod add.reduce multiply.reduce add.accumulate multiply.accumulate cumulative_sum "
    "cumulative_prod nansum nanprod nancumsum nancumprod trace ptp einsum"
)
"""These compute in a dtype that holds that of `out` too."""

_VIEWS = _names(
    "transpose permute_dims matrix_transpose linalg.matrix_transpose swapaxes moveaxis squeeze expand_dims "
    "flip flipud fliplr rot90 atleast_1d atleast_2d atleast_3d split array_split hsplit vsplit unstack"
)
_BY_LAYOUT = _names("reshape ravel asarray ascontiguousarray")
"""These copy or not, by the strides."""
_READ_ONLY_VIEWS = _names("broadcast_to diagonal linalg.diagonal lib.stride_tricks.sliding_window_view")
_CONVERSIONS = _names("array asarray asanyarray ascontiguousarray astype from_dlpack")
_TRANSFORMS = _names("fft.fft2 fft.ifft2 fft.fftn fft.ifftn")
_ROUNDS_INTEGERS_TO_THEMSELVES = np.round(_probe := np.arange(1)) is _probe  # Before NumPy 2.4.

_IN_C_ORDER = _names("zeros ones empty full arange eye identity tri flatten ravel ascontiguousarray")
_NEVER_SCALARS = _names(
    "zeros ones empty full zeros_like ones_like empty_like full_like constant array asarray asanyarray copy "
    "where select broadcast_to broadcast_arrays expand_dims tensordot linalg.tensordot tile roll pad isin "
    "from_dlpack block cov diff unique unique_all unique_inverse lib.stride_tricks.sliding_window_view"
)
_KEEP_SCALARS = _names("astype transpose permute_dims moveaxis real imag view reshape squeeze")
"""These give a scalar for a scalar, and an array for an array."""


def call(function: NumpyFunction, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Calls a function on wires, with the effects that NumPy's function of this name has."""
    if (name in _UFUNCS and not options) or not is_tracing() or current().definition:
        return function(*args, **options)
    layouts = _layouts(name, args, options)
    if not function.variadic:
        args, options = (), function.named(args, options)
    if name == "where" and any(value is None for value in options.values()):
        raise TraceError("np.where cannot choose None: a wire holds only numbers")
    if options.get("dtype") is not None:
        options["dtype"] = _numpy_dtype(options["dtype"])
    if type(out := options.get("out")) is np.ndarray:
        raise aliasing.PlainWrite(out)
    if isinstance(out := out[0] if isinstance(out, tuple) and len(out) == 1 else out, Wire):
        return _returned(name, _into(out, function, name, args, options))
    sources = list(args) if function.variadic else [options.get(each) for each in function.operands[:1]]
    source = sources[0] if sources and isinstance(sources[0], Wire) else None
    if name in (*_BY_LAYOUT, "flatten") and source is not None and len(getattr(source.type, "shape", ())) > 1:
        aliasing.memory_of(source).is_reshaped = True
    if name in ("ravel", "flatten") and options.get("order") in ("K", "A") and source is not None:
        options["order"] = "C" if aliasing.is_contiguous(source) or source.ndim < 2 else options["order"]
    result = function(*args, **options)
    if name == "nan_to_num" and not options.get("copy", True) and source is not None:
        return _returned(name, aliasing.update(source, result))

    def again(port: int, place: int) -> aliasing.Read:
        fixed = {key: list(x) if type(x) is list else x for key, x in options.items()}

        def read(base: Wire) -> Wire:
            if not function.variadic:
                return _listed(function(**fixed | {function.operands[0]: base}))[place]
            operands = [x.detached() if isinstance(x, Wire) else x for x in args]
            operands[port] = base
            return _listed(function(*operands, **fixed))[place]

        return read

    if result is source and source is not None:
        result = lift(result).detached()
    for place, part in enumerate(_listed(result)):
        port = _port(name, sources, place)
        if isinstance(part, Wire):
            given = sources[port] if port < len(sources) else None
            array = given if isinstance(given, Wire) else None
            is_list = isinstance(given, list | tuple) and name in _KEEP_SCALARS
            part.zero_d = "array" if is_list else _zero_d(name, array)
            if array is not None and layouts is not None and name in _BY_LAYOUT:
                if np.may_share_memory(layouts[place], aliasing.layout_of(array)):
                    aliasing.share(
                        part, array, None if layouts[0] is aliasing.layout_of(array) else again(0, 0)
                    )
            elif array is not None:
                _note_sharing(name, options, part, array, again(port, place))
            elif type(given) is np.ndarray and _would_share(name, options, given):
                aliasing.share_plain(part, given)
            if layouts is not None and not aliasing.is_scalar(part):
                aliasing.lay_out(part, layouts[place])
            if _is_in_c_order(name, options, array):
                aliasing.mark_contiguous(part)
    return source if source is not None and aliasing.is_all_of(result, source) else result


def _layouts(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any] | None:
    """What NumPy's own function makes of an array that is laid out like the first argument."""
    layout = aliasing.layout_of(args[0]) if args and isinstance(args[0], Wire) else None
    if layout is None or name not in _VIEWS | _BY_LAYOUT or has_wires((args[1:], options)):
        return None
    return _listed(operator.attrgetter(name)(np)(layout, *args[1:], **options))


def created(name: str, result: Any) -> Any:
    """Notes that what `cs.zeros` and its like make is an array of its own, as NumPy's is."""
    if name.removesuffix("_like") in ("zeros", "ones", "full", "constant", "arange", "eye"):
        result.zero_d = "array"
        if name in _IN_C_ORDER:
            aliasing.mark_contiguous(result)
    return result


def _listed(result: Any) -> list[Wire]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _numpy_dtype(dtype: Any) -> Any:
    """Text is read as NumPy reads it, where "i8" has eight bytes. Names that NumPy lacks are ours."""
    if not isinstance(dtype, str | np.dtype):
        return dtype
    try:
        meant = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        return dtype
    if dtype == "f16" and isinstance(dtype, str):
        raise TraceError('to NumPy "f16" is a float of 16 bytes: for 16 bits write np.float16')
    if not meant.isnative:
        raise TraceError(f"a wire has this machine's byte order, so it cannot be {meant}")
    return meant


def _into(
    out: Wire, function: NumpyFunction, name: str, args: tuple[Any, ...], options: dict[str, Any]
) -> Wire:
    aliasing.refuse_argument(out)
    mask = options.pop("where", True) if name in _UFUNCS else True
    if name in _TOTALS and options.get("dtype") is None:

        def widened(x: Any) -> Any:
            if not isinstance(x, Wire | np.ndarray):
                return x
            return emit("cast", x, dtype=np.result_type(x.dtype, out.dtype))

        args = tuple(map(widened, args))
        options = {key: widened(x) if key in ("a", "array") else x for key, x in options.items()}
    value = emit("assigned", function(*args, **options | {"out": None}), out, zero_d="array")
    aliasing.overwrite(out, value if mask is True else emit("where", mask, value, out))
    return out


def _returned(name: str, written: Wire) -> Wire:
    """Two functions give a scalar after they have written into a 0-d array."""
    has_no_axes = isinstance(written.type, TensorType) and not written.type.shape
    return +written if has_no_axes and name in ("dot", "nan_to_num") else written


def _port(name: str, sources: list[Any], place: int) -> int:
    """Which argument a result may be a view of."""
    if name == "einsum":
        return int(isinstance(sources[0], str))
    return place if len(sources) > 1 else 0


def _zero_d(name: str, array: Wire | None) -> aliasing.ZeroD:
    if name in _NEVER_SCALARS or name in _TRANSFORMS:
        return "array"
    if name not in _KEEP_SCALARS or array is None or array.static:
        return "scalar"
    if name not in ("reshape", "squeeze") or array.zero_d == "array":
        return array.zero_d
    if aliasing.may_be_scalar(array):
        return "either"
    return "array" if getattr(array.type, "shape", ()) else array.zero_d


def _is_in_c_order(name: str, options: Mapping[str, Any], array: Wire | None) -> bool:
    if name == "reshape":
        return options.get("order", "C") == "C" and array is not None and aliasing.is_contiguous(array)
    if (name.endswith("_like") or name in ("array", "astype", "copy")) and "order" not in options:
        return array is not None and aliasing.is_contiguous(array)
    return name in _IN_C_ORDER or (options.get("order") == "C" and name in (*_CONVERSIONS, "copy"))


def _copies(name: str, options: Mapping[str, Any]) -> bool | None:
    """NumPy's `copy=`: always, never, or None for only where it must."""
    copy: bool | None = options.get("copy", name in ("array", "astype", "meshgrid") or None)
    return copy


def _would_share(name: str, options: Mapping[str, Any], plain: NDArray[Any]) -> bool:
    """Whether NumPy's result may be a view of a plain array."""
    if _copies(name, options):
        return False
    if name in _CONVERSIONS:
        return options.get("dtype") is None or as_dtype(options["dtype"]) == plain.dtype
    return name in _VIEWS or name in _READ_ONLY_VIEWS or name in ("broadcast_arrays", "meshgrid", "reshape")


def _note_sharing(
    name: str, options: Mapping[str, Any], view: Wire, array: Wire, read: aliasing.Read
) -> None:
    """Where a rank or a dtype is open, a result counts as a view: a write then waits for the types."""
    axes = len(array.type.shape) if isinstance(array.type, TensorType) and array.type.has_rank else None
    if copy := _copies(name, options):
        return
    if name in _VIEWS:
        aliasing.share(view, array, read)
    elif name in _READ_ONLY_VIEWS or (name == "diag" and axes != 1):
        aliasing.share(view, array, read, writable=False)
    elif name == "broadcast_arrays":
        aliasing.share(view, array, read, writable=view.type == array.type)
    elif name in ("reshape", "ravel"):
        follows_layout = aliasing.is_contiguous(array) and options.get("order", "C") in ("C", None)
        is_view = follows_layout or axes == 0 or (name == "reshape" and (axes == 1 or copy is not None))
        aliasing.share(view, array, read) if is_view else aliasing.may_share(view, array)
    elif name == "einsum" and _sums_nothing(view):
        is_plain = options.get("dtype") is None and not options.get("optimize")
        aliasing.share(view, array, read) if is_plain else aliasing.may_share(view, array)
    elif name in ("view", "meshgrid") or (name in ("real", "imag") and _may_be_complex(array)):
        aliasing.may_share(view, array)
    elif name in _CONVERSIONS or _does_nothing(name, options, array):
        wants_c_order = options.get("order") == "C" or name == "ascontiguousarray"
        keeps_layout = (not wants_c_order or aliasing.is_contiguous(array)) and view.type == array.type
        _note_identity(view, array, keeps_layout)


def _may_be_complex(array: Wire) -> bool:
    return not isinstance(array.type, TensorType) or array.type.dtype.may_be_complex


def _note_identity(view: Wire, array: Wire, keeps_layout: bool) -> None:
    """The function gives its argument back, unless it has to change the dtype."""
    dtypes = [getattr(wire.type, "dtype", None) for wire in (view, array)]
    if dtypes[0] == dtypes[1] and keeps_layout:
        aliasing.share(view, array, None)
        if aliasing.is_contiguous(array):
            aliasing.mark_contiguous(view)
    elif dtypes[0] == dtypes[1] or not all(isinstance(dtype, DType) for dtype in dtypes):
        aliasing.may_share(view, array)


def _does_nothing(name: str, options: Mapping[str, Any], array: Wire) -> bool:
    if name in ("round", "around") and _ROUNDS_INTEGERS_TO_THEMSELVES and options.get("decimals", 0) >= 0:
        dtype = getattr(array.type, "dtype", None)
        return dtype is None or bool(dtype.is_integer or dtype.is_unknown)
    if name in ("diff", "matrix_power", "linalg.matrix_power"):
        return type(n := attribute(options.get("n"))) is int and n == (name != "diff")
    if name in _TRANSFORMS:
        chosen = next((options[key] for key in ("axes", "s") if options.get(key) is not None), None)
        return getattr(array.type, "shape", None) == () if chosen is None else not len(chosen)
    return name == "real"


def _sums_nothing(result: Wire) -> bool:
    """Whether the einsum that has just been traced only picks and orders the axes of one operand."""
    left, arrow, right = result.builder.steps[-1].label["subscripts"].replace(".", "").partition("->")
    return "," not in left and (set(left) <= set(right) if arrow else len(set(left)) == len(left))
