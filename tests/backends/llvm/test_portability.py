"""Other processors and systems, and the code cache as whole processes meet it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64
from cospan.backends.llvm.emitting import trampoline
from cospan.backends.llvm.emitting.driver import emit_units
from cospan.backends.llvm.runtime import pool
from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.target import ARM64, Target
from tests.backends.llvm.compiled_tools import compiled, normal, run_python, softmax
from tests.backends.llvm.kernel_tools import FOREIGN_TARGETS, assembly, build, name_of

pytestmark = pytest.mark.emulated

MACOS = Target("macos", "arm64-apple-darwin", "apple-m1", "+neon")
WINDOWS = Target("windows", "x86_64-pc-windows-msvc", "x86-64", "+sse2")

PROGRAM = """
    x = np.ones((600, 600), "f4")
    assert (cs.trace(lambda x: x.sum(axis=1)).compile(f32["n", 600])(x) == 600).all()
"""


@pytest.fixture(scope="module")
def plan():
    external = cs.primitive(lambda x: x)(np.cbrt)

    def mixed(x, i):
        scores = softmax(np.take(x, i, axis=0) @ x.T)
        halved = cs.while_loop(lambda x: x.sum() > 1, lambda x: external(x) / 2, x)
        return scores, np.argsort(x, kind="stable"), np.sin(halved @ normal(40, 10)), x.astype("f2").argmax()

    return compiled(mixed, f32[cs.Dim("n", min=1), 40], i64["k"])._machine.plan


@pytest.mark.parametrize("target", [ARM64, MACOS, WINDOWS], ids=name_of)
@pytest.mark.heavy
def test_whole_programs_are_emitted_and_verified_for_other_systems(plan, target):
    runtime = Unit(target)
    pool.build_library(runtime)
    trampoline.build_library(runtime, "2")
    text = "\n".join(map(assembly, [*emit_units(plan, target), runtime]))
    for only_on_linux in ("sched_getcpu", "sched_setaffinity"):
        assert (only_on_linux in text) == target.is_linux
    assert ("sched_yield" in text) == (target is not WINDOWS)
    if target.is_arm:
        assert "fmla" in text
        assert "CNTVCT_EL0" in text  # The other counter, PMCCNTR_EL0, traps outside the kernel.


def test_a_python_without_the_calls_of_posix():
    done = run_python(
        """
    import mmap
    for name in ["sched_getaffinity", "fork", "register_at_fork", "geteuid", "MADV_DONTNEED"]:
        vars(os).pop(name, None), vars(mmap).pop(name, None)
    """
        + PROGRAM
    )
    assert done.returncode == 0, done.stderr


def test_processes_share_the_cache_and_mend_it(tmp_path):
    def run(prelude=""):
        done = run_python(prelude + PROGRAM, COSPAN_CACHE=str(tmp_path))
        assert done.returncode == 0, done.stderr

    with ThreadPoolExecutor(2) as together:
        list(together.map(run, ["", ""]))
    entries = list(tmp_path.iterdir())
    assert len(entries) == 3  # The program, the pool and the trampoline.
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9] + os.urandom(9))
    run()
    run("\n    from cospan.backends.llvm.runtime import jit; jit.Translation = None")


@pytest.mark.parametrize("target", [*FOREIGN_TARGETS, MACOS, WINDOWS], ids=name_of)
def test_a_large_frame_is_probed_before_an_early_exit(target):
    def body(b, function, count):
        with b.if_then(count > 0):
            b.call_with(function, b.stack(1 << 20))

    before_the_exit, _ = re.split(
        r"\b(?:test|cmp)q?\s+(?:%rsi|%rdx|x1|\$0),", assembly(build(body, 1, 1, target)), maxsplit=1
    )
    assert re.search("__chkstk" if target.is_windows else r"\$4096, %rsp|sp, #1, lsl #12", before_the_exit)


def test_other_users_of_llvm_keep_their_settings():
    done = run_python(f"""
    import llvmlite.binding as llvm
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()

    def theirs():
        module = llvm.parse_assembly('''
            define void @f(ptr %call, i1 %needed) nounwind {{
              %room = alloca [64 x i8]
              br i1 %needed, label %work, label %done
            work:
              call void %call(ptr %room)
              br label %done
            done:
              ret void
            }}''')
        return llvm.Target.from_triple("x86_64-linux").create_target_machine().emit_assembly(module)

    before = theirs()
    assert before.index("testb") < before.index("%rsp")  # It is shrink-wrapped.
    {PROGRAM}
    assert theirs() == before
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.frameworks
@pytest.mark.parametrize("order", ["ours, theirs", "theirs, ours"])
def test_numba_in_the_same_process(order):
    pytest.importorskip("numba")
    source = f"""
    from concurrent.futures import ThreadPoolExecutor

    def ours(n):
        x = np.ones((n, 300), "f4")
        assert (cs.trace(lambda x: x @ x.T).compile(f32[n, 300])(x) == 300).all()

    def theirs(n):
        import numba
        assert numba.njit(lambda x: (x * n).sum())(np.ones(300)) == 300 * n

    for each in [{order}]:
        each(70)
    with ThreadPoolExecutor(2) as together:
        list(together.map(lambda each, n: each(n), [{order}] * 4, range(62, 70)))
    """
    done = run_python(source, COSPAN_CACHE="off")
    assert done.returncode == 0, done.stderr
