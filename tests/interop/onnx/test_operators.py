"""Operators against onnxruntime where the node tests are thin: mixed attributes, dims, and older opsets."""

import random as plain

import numpy as np
import onnx
import pytest
from onnx import helper

import cospan as cs
from tests.interop.onnx.models import assert_same, floats, parsed, runtime

DRAWS = {}


def drawn(function):
    """A function from a generator to `node(...)`."""
    DRAWS[function.__name__] = function
    return function


def node(kind, opset, x, *constants, outputs=1, dims=(), **attrs):
    """A model of one node and its input, with a dim for each of the axes in `dims`."""
    names = ["" if value is None else f"c{k}" for k, value in enumerate(constants)]
    results = [f"y{k}" for k in range(outputs)]
    shape = [f"n{axis}" if axis in dims else size for axis, size in enumerate(x.shape)]
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *names], results, **attrs)],
        kind,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            onnx.numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names, constants)
            if name
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), x


def some(random, low, high, count=2):
    return [random.randint(low, high) for _ in range(count)]


def image(random, channels=2):
    return floats(2, channels, *some(random, 7, 11))


def window(random, kernel):
    options = {"strides": some(random, 1, 3), "dims": random.choice([(), (0, 2, 3)])}
    if random.random() < 0.3:
        strides = [min(pair) for pair in zip(options["strides"], kernel)]
        return options | {
            "auto_pad": random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]),
            "strides": strides,
        }
    return options | {
        "pads": [random.randrange(size) for size in kernel * 2],
        "dilations": some(random, 1, 2),
    }


@drawn
def conv(random):
    kernel, group = some(random, 1, 4), random.choice([1, 2])
    weight = floats(6, 4 // group, *kernel)
    return node("Conv", 11, image(random, 4), weight, floats(6), group=group, **window(random, kernel))


@drawn
def conv_transpose(random):
    kernel, group = some(random, 1, 4), random.choice([1, 2])
    options = window(random, kernel)
    options["output_padding"] = [random.randrange(stride) for stride in options["strides"]]
    return node(
        "ConvTranspose",
        11,
        image(random, 4),
        floats(4, 3, *kernel),
        floats(3 * group),
        group=group,
        **options,
    )


@drawn
def pool(random):
    kernel = some(random, 1, 4)
    options = window(random, kernel) | {"kernel_shape": kernel, "ceil_mode": random.randrange(2)}
    if random.random() < 0.5:
        indices = {"outputs": 2, "storage_order": random.randrange(2)} if random.random() < 0.5 else {}
        return node("MaxPool", 19, image(random), **options, **indices)
    options["count_include_pad"] = (
        0 if options["ceil_mode"] and "dilations" in options else random.randrange(2)
    )
    if random.random() < 0.5:
        options |= {"dilations": [1, 1], "count_include_pad": 1}
    return node("AveragePool", 19, image(random), **options)


@drawn
def resize(random):
    scales = np.float32([1, 1, *random.choices([0.5, 0.75, 1, 1.5, 2, 3], k=2)])
    options = {"dims": random.choice([(), (0, 2, 3)]), "mode": random.choice(["nearest", "linear"])}
    if (opset := random.choice([9, 10, 13, 13, 19, 19])) < 11:
        kind = "Upsample" if opset == 9 else "Resize"
        return node(kind, opset, image(random), np.maximum(scales, 1) if opset == 9 else scales, **options)
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options |= {
        "coordinate_transformation_mode": random.choice(ways),
        "mode": random.choice(["linear", "cubic"]),
    }
    given = (scales,) if random.random() < 0.5 else (None, [2, 2, *some(random, 2, 14)])
    return node("Resize", opset, image(random), None, *given, **options | {"dims": options["dims"][1:]})


@drawn
def slice_(random):
    ends = [*range(-8, 9), -(2**63), 2**63 - 1]
    step = random.choice([1, 1, 2, -1, -3])
    start, stop = random.choice(ends), random.choice(ends[:-1] if step < 0 else ends)
    return node("Slice", 13, floats(2, 6), [start], [stop], [-1], [step], dims=random.choice([(), (1,)]))


@drawn
def pad(random):
    mode, pads = (
        random.choice(["constant", "reflect", "edge"]),
        [0, 0, *some(random, -2, 2), 0, 0, *some(random, -2, 2)],
    )
    options = {"mode": mode, "dims": random.choice([(), (2, 3)])}
    if random.random() < 0.5:
        return node("Pad", 10, image(random), pads=pads, value=1.5, **options)
    return node("Pad", 13, image(random), pads, np.float32(1.5), **options)


@drawn
def recurrent(random):
    kind, gates = random.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = random.choice(["forward", "reverse", "bidirectional"])
    ways, options = (
        1 + (direction == "bidirectional"),
        {"direction": direction, "hidden_size": 2, "dims": (0,)},
    )
    weights = floats(ways, gates * 2, 4), floats(ways, gates * 2, 2), floats(ways, gates * 4)
    given = [np.int32(some(random, 1, 5, 3)) if random.random() < 0.6 else None, floats(ways, 3, 2)]
    if kind == "LSTM":
        given += [floats(ways, 3, 2, seed=1), floats(ways, 6)]
        options["input_forget"] = random.randrange(2)
    if kind == "GRU":
        options["linear_before_reset"] = random.randrange(2)
    if random.random() < 0.4:
        options["clip"] = 0.8
    return node(kind, 14, floats(5, 3, 4), *weights, *given, outputs=2 + (kind == "LSTM"), **options)


@drawn
def grid_sample(random):
    options = {
        "mode": random.choice(["nearest", "linear", "cubic"]),
        "padding_mode": random.choice(["zeros", "border", "reflection"]),
        "align_corners": random.randrange(2),
    }
    return node("GridSample", 20, image(random), 2 * floats(2, 3, 4, 2), dims=(2, 3), **options)


@drawn
def scatter(random):
    reduction, axis = random.choice(["add", "mul", "max", "min"]), random.choice([0, -1])
    places, dtype = np.reshape(some(random, -3, 2, 6), (2, 3)), random.choice(["f4", "i4"])
    x, updates = ((3 * floats(*shape)).astype(dtype) for shape in ((3, 4), (2, 3)))
    if random.random() < 0.5:
        return node("ScatterElements", 18, x, places, updates, axis=axis, reduction=reduction, dims=(0, 1))
    return node(
        "ScatterND", 18, x, places.reshape(6, 1), np.tile(updates.reshape(6, 1), 4), reduction=reduction
    )


@pytest.mark.parametrize("family", DRAWS)
def test_mixed_attributes(family, count=25):
    for seed in range(count):
        model, x = DRAWS[family](plain.Random(seed))
        diagram, params = cs.from_onnx(model)
        try:
            assert_same(diagram(x, params=params), runtime(model)(x), 1e-4)
        except AssertionError as error:
            error.add_note(onnx.printer.to_text(model.graph))
            raise


X = floats(2, 3, 4)
OLDER = [
    node("Softmax", 11, X, dims=(0, 1, 2)),
    node("LogSoftmax", 11, X, axis=0),
    node("Hardmax", 11, X),
    node("Softmax", 13, X, axis=1),
    node("Clip", 7, X, min=-0.5),
    node("Slice", 9, X, starts=[1, -3], ends=[9, -1], axes=[0, 2]),
    node("Split", 11, X, split=[1, 3], axis=-1, outputs=2),
    node("Split", 13, X, axis=2, outputs=2, dims=(2,)),
    node("Squeeze", 11, X[:1], axes=[0]),
    node("Unsqueeze", 11, X, axes=[-1, 0]),
    node("ReduceSum", 11, X, axes=[0, -1], keepdims=0),
    node("ReduceMax", 13, X),
    node("ReduceMean", 13, (X * 9).astype("i4"), axes=[1]),
    node("TopK", 9, X, k=2, outputs=2),
    node("Upsample", 7, X[None], scales=[1.0, 1.0, 2.0, 3.0]),
    node("Dropout", 7, X, ratio=0.3),
    node("Dropout", 10, X, ratio=0.3),
    node("BatchNormalization", 7, X, floats(3), floats(3, seed=1), floats(3, seed=2), abs(floats(3))),
    node("GroupNormalization", 21, X, floats(3), floats(3, seed=1), num_groups=3),
    node("Gemm", 7, X[0], floats(3, 5), floats(5), transA=1, alpha=0.5, beta=2.0),
    node("HardSigmoid", 7, X, alpha=0.4),
    node("Softsign", 7, X),
    node("ThresholdedRelu", 10, X),
    node("MeanVarianceNormalization", 9, X, axes=[0, 2]),
    node("PRelu", 7, X, floats(3, 1)),
    node("Div", 7, (X * 9).astype("i8"), np.int64([2, -2, 3, -3])),
    node("Pow", 15, np.int64([2, -1, 1, -3]), np.int64([-1, -3, -2, 3])),
    node("OneHot", 11, np.int64([-1, 0, 5]), np.int64(3), np.float32([2, 7]), axis=0),
    node("DepthToSpace", 7, floats(1, 8, 2, 3), blocksize=2),
    node("Reshape", 7, X, [0, -1], dims=(0, 1)),
]


@pytest.mark.parametrize(("model", "x"), OLDER, ids=[model.graph.name for model, _ in OLDER])
def test_each_version_has_its_own_meaning(model, x):
    diagram, params = cs.from_onnx(model)
    assert_same(diagram(x, params=params), runtime(model)(x))


def test_an_operator_of_many_boxes_is_closed_into_one():
    model, _ = node("Resize", 13, X, None, np.float32([1, 2, 2]), mode="linear")
    assert [box.name for box in cs.from_onnx(model)[0].boxes] == ["Resize"]


def test_an_index_tuple_out_of_bounds_is_not_taken_for_another():
    model, x = node("GatherND", 13, X, [[0, 3]])
    with pytest.raises(IndexError):
        cs.from_onnx(model)[0](x)


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 0.6, 0.9, 1.1, 1.3, 2 / 3, 4 / 3, 2**0.5])
def test_resize_reads_a_scale_as_the_fraction_that_it_stands_for(scale):
    """onnxruntime and PyTorch each round in their own way. Where they agree, so do we."""
    options = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    model, _ = node("Resize", 18, X, None, np.float32([1, 1, scale]), dims=(0, 1, 2), **options)
    (diagram, params), theirs, compared = cs.from_onnx(model), runtime(model), 0
    for length in range(3, 41):
        x = np.arange(length, dtype="f4")[None, None]
        pytorch = np.floor(np.arange(int(length * scale), dtype="f4") * np.float32(1 / scale))
        if np.array_equal(np.ravel(theirs(x)), pytorch):
            np.testing.assert_array_equal(diagram(x, params=params)[0, 0], pytorch)
            compared += 1
    assert compared >= 10


def test_a_float_range_is_as_long_as_the_runtime_makes_it():
    for start, limit, step in (
        (0.1, 0.4, 0.1),
        (0, 0.7, 0.1),
        (0.3, 0.9, 0.2),
        (1, 0.1, -0.3),
        (0.1, 1.1, 0.5),
    ):
        model = parsed(f"""g (float x) => (float[?] y) <float a = {{{start}}}, float b = {{{limit}}},
            float c = {{{step}}}> {{ r = Range(a, b, c) y = Add(r, x) }}""")
        x = np.zeros((), "f4")
        assert_same(cs.from_onnx(model)[0](x), runtime(model)(x))


@pytest.mark.parametrize("dims", [(), (1, 2)])
@pytest.mark.parametrize("scales", [[1, 1.1, 1.2], [1, 1.1, 1.5]])
def test_resize_copies_an_input_whose_shape_stays(scales, dims):
    model, x = node("Resize", 18, X, None, np.float32(scales), mode="linear", dims=dims)
    diagram, params = cs.from_onnx(model)
    assert_same(diagram(x, params=params), runtime(model)(x), 1e-4)
