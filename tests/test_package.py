"""What the package as a whole promises: its public names, their reference, and a light import."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import cospan as cs
from cospan.api import operations
from docs import reference

EXTRAS = {"cryptography", "dask", "grpc", "huggingface_hub", "jax", "jinja2", "onnx", "tokenizers", "torch"}


def modules_after(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_misspelt_name_suggests_the_right_one():
    with pytest.raises(AttributeError, match="did you mean 'softmax'"):
        _ = cs.sofmax


def test_type_checkers_see_every_public_name():
    stub = ast.parse(Path(cs.__file__).with_suffix(".pyi").read_text("utf-8"))
    imported = {node.asname for node in ast.walk(stub) if isinstance(node, ast.alias) and node.asname}
    assert imported | set(operations.__all__) == set(cs.__all__)


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text("utf-8") == reference.text(), "run: python docs/reference.py"


def test_no_public_name_imports_an_extra():
    assert modules_after("from cospan import *; import cospan.cli") & EXTRAS == set()


def test_the_interpreter_loads_no_compiler_and_no_algebra_system():
    code = "import cospan as cs, numpy; (cs.nn.LayerNorm(2) >> cs.tanh).check(); cs.tanh(numpy.ones(2))"
    assert modules_after(code) & {"llvmlite", "matplotlib", "ml_dtypes", "sympy"} == set()


def test_a_first_compile_loads_only_the_kernels_that_it_needs():
    loaded = modules_after("import cospan as cs; (cs.tanh >> cs.sum).compile(cs.f32['n'])")
    spare = (
        "convolution|explain|lowering.routines|emitting.(attention|sorting)|interpreter|library.fft|ml_dtypes"
    )
    assert [name for name in loaded if re.search(spare, name)] == []


def test_the_rarer_operations_load_on_first_use_and_replace_no_others():
    code = """
import sys, numpy as np, cospan as cs
from cospan.library import FUNCTIONS, registry
cs.trace(lambda x: cs.nn.relu(x).mean(), cs.f32[2])
assert "cospan.library.fft" not in sys.modules
before = [dict(table.data) for table in (FUNCTIONS, registry)]
cs.trace(np.fft.rfft, cs.f32[2])
assert all(table[name] is old[name] for table, old in zip((FUNCTIONS, registry), before) for name in old)
"""
    assert "cospan.library.fft" in modules_after(code)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("cospan", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_only_the_package_itself_imports_its_modules_by_string():
    package = Path(cs.__file__).parent
    by_string = re.compile(r"""(import_module|__import__|require)\(\s*f?["'](cospan|\.)""")
    found = [file for file in package.rglob("*.py") if by_string.search(file.read_text("utf-8"))]
    assert found == [package / "__init__.py"]


@pytest.mark.parametrize("freezes", [False, True])
def test_importing_leaves_the_collector_as_it_was(freezes):
    script = f"""
import gc
if {freezes}:
    gc.freeze()
was_frozen = gc.get_freeze_count() > 0
from cospan import trace
assert gc.isenabled() and (gc.get_freeze_count() > 0) == was_frozen
"""
    subprocess.run([sys.executable, "-c", script], check=True)
