"""The builder infers types, folds constants, shares equal nodes and drops dead ones; patterns find them."""

import numpy as np

from cospan import bool_, f32, f64, i64
from cospan.backends.numpy.interpreter import Interpreter
from cospan.ir.builder import Builder
from cospan.ir.patterns import Definition, Pattern, tree


def kinds(program):
    return [node.op.kind for node in program.steps]


def test_types_are_inferred_and_values_are_numpys():
    builder = Builder()
    x, y = builder.input(f32[4, 1, 3]), builder.input(f32[2, 3])
    product = (x * y + 1) @ y.transpose((1, 0))
    assert (product.type, (x < y).type) == (f32[4, 2, 2], bool_[4, 2, 3])
    a, b = np.arange(12, dtype=np.float32).reshape(4, 1, 3), np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(Interpreter(builder.finish([product]))([a, b])[0], (a * b + 1) @ b.T)


def test_equal_nodes_are_shared_and_dead_ones_dropped():
    builder = Builder()
    x, y = builder.input(f32["n"]), builder.input(f32["n"])
    assert x + y is y + x and x - y is not y - x
    assert x.like(0.0) is not x.like(-0.0)
    assert kinds(builder.finish([x + y])) == ["add"]


def test_constants_fold_unless_a_machine_a_dim_or_an_error_has_a_say():
    builder = Builder()
    two, row = builder.scalar(2, f64), builder.constant(np.arange(3))
    assert (two * two).apply("sqrt").known == 2
    assert two.apply("exp").known is None
    assert row.slice(0, builder.input(f32["n"]).shape[0], 1).known is None
    assert row.take(builder.scalar(3, i64)).known is None


def test_a_pattern_matches_values_and_finished_programs_alike():
    builder = Builder()
    x, y = builder.input(f32[3]), builder.input(f32[3])
    values = [x * x + 1, x.like(1).broadcast((3,)) + x * x, x * y + 1, x * x + 2, x * x - 1]
    makers = {node.outputs[0]: node for node in builder.finish(values).steps}
    pattern = Pattern(tree("add", 1, tree("multiply", "a", "a")))
    for terms in (values, [Definition(value.wire, makers) for value in values]):
        found = [[parts["a"].wire for parts, _ in pattern.matches(term)] for term in terms]
        assert found == [[x.wire], [x.wire], [], [], []]
