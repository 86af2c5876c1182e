"""Small models written as text, and onnxruntime to compare with."""

import numpy as np
import onnx
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def parsed(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    for value in model.graph.input:  # The parser of the oldest onnx that we take reads only plain names.
        for dim in value.type.tensor_type.shape.dim:
            if "_plus_" in dim.dim_param:
                dim.dim_param = dim.dim_param.replace("_plus_", " + ")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def runtime(model):
    """The model as a function that gives a list of arrays."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [value.name for value in session.get_inputs()]
    return lambda *args: session.run(
        None, {name: np.asarray(arg, order="C") for name, arg in zip(names, args)}
    )


def assert_same(results, expected, tolerance=1e-5):
    results, expected = (each if isinstance(each, list | tuple) else [each] for each in (results, expected))
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
