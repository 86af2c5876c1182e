"""What the reader refuses, and where it says that the fault is."""

import random
from pathlib import Path

import pytest

import cospan as cs
from cospan.frontend.text import limits, reader
from tests.random_programs.pass_fuzzing import judge, mutant

GOLDEN = Path(__file__).parent / "golden"
BY_HAND = (GOLDEN / "by_hand.cospan").read_text()


def program(line, before=""):
    return f"cospan 1\n{before}\nprogram(x) {{\n{line}\nreturn x\n}}\n"


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("y = tanhh(x)", 5, "no operation or definition 'tanhh'; did you mean 'tanh'"),
        ("y = deferred(x, function=1, name=2)", 5, "no operation or definition 'deferred'"),
        ("y = tanh(xx)", 10, "no variable xx; did you mean 'x'"),
        ("y = tanh(x, x)", 5, "tanh takes 1 input, but gets 2"),
        ("y, z = tanh(x)", 8, "tanh gives 1 result, but is used for 2"),
        ("y = f(x, x)", 5, "f takes 1 input, but gets 2"),
        ("y = sum(x, axes=1)", 5, "no attribute 'axes'; did you mean 'axis'"),
        ("y = sum(axis=1, x)", 17, "inputs come before attributes"),
        ("y = sum(x, axis=1, axis=2)", 20, "axis is given twice"),
        ("y = reshape(x)", 5, "needs the attribute 'shape'"),
        ("y = reshape(x, shape=(n, 2))", 23, r"dim\(n\)"),
        ("y = scan(x, body=1)", 5, "body of scan is the name of a definition"),
        ("y = load(path=1)", 5, "path of load is text"),
        ('y = load(path="w", type=f32["n"])', 29, "without quotes"),
        ('y = load(path="w", type=f32[n / 2])', 29, "divide with //"),
        ('y = load(path="w', 15, "does not end on its line"),
        ('y = f(x, named="a", prefix="b")', 5, "stands alone"),
        ('y = box(x, name="g", takes=())', 5, "0 types in takes, for 1 wires"),
        ("y = i8[2](1, 300)", 5, "'300' is not a value of i8"),
        ("y = f16[1](1e9)", 5, "too large for f16"),
        ("y = f32[3](1, 2)", 5, "has 3 elements, but 2 are given"),
        ('y = tensor("w")', 5, "no tensor 'w'"),
        ("y = x[x:]", 8, "a slice has integer bounds"),
        ("y = x[1.5]", 7, "expected an integer"),
        ("y = np.exp(x)", 5, "by its name alone"),
        ("y = 1 < x < 2", 11, "do not chain"),
        ("y = x $ 2", 7, "expected the end of the line"),
        ("nan = tanh(x)", 1, "cannot be the name of a variable"),
        ("y = __import__('os')", 5, "no operation or definition"),
        ("y = " + "(" * 100, 53, "nested at most 48 deep"),
        ("y = " + "-" * 100 + "x", 53, "nested at most 48 deep"),
        ("y = " + "9" * 400, 5, "at most 310 digits"),
        ("y = arange(size=dim((a + b + c + d + e) ** 20))", 21, "terms|too"),
    ],
)
def test_an_error_has_its_line_and_column(line, column, message):
    with pytest.raises(cs.FormatError, match=rf"^<text>, line 4, column {column}: .*({message})"):
        cs.from_text(program(line, "def f(a) { return a }"))


@pytest.mark.parametrize(
    "expression",
    ["(x > 0) & (x < 2)", "1 + x", "1 - x", "x | x ^ x & ~x << x + 1 >> 2 == x", "2 * -x ** -x @ x"],
)
def test_operators_mean_what_they_do_in_traced_python(expression):
    assert cs.from_text(program(f"x = {expression}")) == cs.trace(eval(f"lambda x: {expression}"))


def test_an_error_shows_the_place():
    with pytest.raises(cs.FormatError) as caught:
        cs.from_text(program("    y = add(x, z)"))
    assert str(caught.value).splitlines()[1:3] == ["      y = add(x, z)", "                 ^"]


def test_a_type_error_names_the_line_of_the_file(tmp_path):
    (tmp_path / "bad.cospan").write_text(program("y = matmul(x, f32[2](1, 2))"))
    with pytest.raises(cs.CheckError, match=r"bad\.cospan:4 +y = matmul"):
        cs.load(tmp_path / "bad.cospan")[0].check(cs.f32[3])


@pytest.mark.parametrize("line", ["y = mean(x, dtype=1.5)", "y = open_params(opened=f)", 'y = send(to="a")'])
def test_a_senseless_box_is_refused_by_the_check(line):
    diagram = cs.from_text(program(line, "def f(a) { return a }"))
    with pytest.raises(cs.CheckError, match="<text>:4"):
        diagram.check(cs.f32[3])


@pytest.mark.parametrize("name", ["by_hand", "layers", "control"])
def test_every_truncation_is_called_one(name):
    text = (GOLDEN / f"{name}.cospan").read_text().rstrip()
    for length in range(0, len(text), 1 if name == "by_hand" else 7):
        with pytest.raises(cs.FormatError, match="truncated"):
            cs.from_text(text[:length])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cospan 3\nwhatever comes next", "version 3 of the format, newer"),
        ("cospan 0\n", "no version 0"),
        ('{"nodes": []}', "not a cospan program"),
        ("import cospan as cs\n", "not a cospan program"),
        (program("") + "program() { return }", "nothing after the program"),
        (program("", "def f(a) { return f(a) }"), "no operation or definition 'f'"),
    ],
)
def test_a_newer_or_foreign_text_says_which(text, message):
    with pytest.raises(cs.FormatError, match=message):
        cs.from_text(text)


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.replace("    ", "\t").replace(", ", ",").replace(" = ", "=").rstrip(),
        lambda text: text.replace(", ", " ,\u00a0 ").replace("(", "( ").replace("]", " ]"),
        lambda text: text.replace("\n", "  # a (comment], with } marks\n"),
    ],
)
@pytest.mark.parametrize("name", ["by_hand", "control", "ragged"])
def test_spacing_and_line_ends_change_nothing(retyped, name):
    text = (GOLDEN / f"{name}.cospan").read_text()
    assert cs.from_text(retyped(text)) == cs.from_text(text)


def _tower(height, calls):
    lines = ["def f0(x) { return tanh(x) }"]
    lines += [f"def f{k + 1}(x) {{ return {f'f{k}(' * calls}x{')' * calls} }}" for k in range(height)]
    return program(f"x = f{height}(x)", "\n".join(lines))


def test_definitions_nest_to_the_limit():
    diagram = cs.from_text(_tower(60, 1))
    assert cs.from_text(diagram.to_text()) == diagram
    assert diagram(0.0) == 0
    with pytest.raises(cs.FormatError, match="at most 64 deep"):
        cs.from_text(_tower(2000, 1))


def test_a_short_text_cannot_stand_for_a_vast_program():
    with pytest.raises(cs.FormatError, match=f"more than {limits.MAX_OPENED_BOXES:,} boxes"):
        cs.from_text(_tower(40, 2))


def test_a_text_has_a_greatest_length(monkeypatch):
    monkeypatch.setattr(reader, "MAX_CHARACTERS", 100)
    with pytest.raises(cs.FormatError, match="too long"):
        cs.from_text(BY_HAND)


def test_the_fuzzer_gets_past_the_grammar():
    choices = random.Random(0)
    accepted = sum(judge(mutant(BY_HAND, choices)) for _ in range(400))
    assert 10 < accepted < 200
