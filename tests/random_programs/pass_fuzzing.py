"""The text parser under a fuzzer: a damaged text is refused, or is a program like any other."""

import contextlib
import functools
import random as plain
import re
from pathlib import Path

import cospan as cs
from cospan.ir.op import registry
from tests.random_programs.passes import joins

_GOLDEN = Path(__file__).parents[1] / "frontend" / "text" / "golden"
_TOKEN = re.compile(r'"[^"\n]*"|\w+|\s+|.')
_ODD = [
    *"()[]{},.:=-+*/@?#\"'\\\n\t\0\u00e9\u0663\u00b2\u2028\ufeff\ud800",
    *[
        "...",
        "->",
        "**",
        "//",
        "==",
        "()",
        "(1,)",
        "(())",
        "0",
        "-1",
        "1.5",
        "1e999",
        "nan",
        "inf",
        "None",
        "True",
        '""',
        '"/"',
        '"\\ud800"',
    ],
    *[
        "wires",
        "return",
        "def",
        "program",
        "param",
        "dim",
        "ragged",
        "let",
        "lambda",
        "float",
        "Shape[2]",
        "Nat(n)",
        "dim(n)",
        "operand(0)",
    ],
    *[
        "f32",
        "f32[()]",
        "f32[n]",
        "f32[...]",
        "bool(True)",
        "i8[1](300)",
        'tensor("x")',
        'Host("a")',
        "fixed64(8,8)",
        "{a:f32[1]}",
    ],
    *("9" * 19, "9" * 400, "(" * 100, "n**9999", "(a+b+c+d)**60"),
]


@functools.cache
def _golden_texts():
    return [path.read_text(encoding="utf-8") for path in sorted(_GOLDEN.glob("*.cospan"))]


def mutant(text, random):
    """The text with a few tokens dropped, doubled, exchanged or replaced, or with its end cut off."""
    tokens = _TOKEN.findall(text)
    places = [at for at, token in enumerate(tokens) if token.strip(" ")][2:]
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, other = random.choice(places), random.choice(places)
        # A word for a word is likelier to get past the grammar, to what lies behind it.
        word = random.choice([at for at in places if tokens[at].isalnum() or "_" in tokens[at]] or places)
        match random.randrange(12):
            case 0:
                tokens[at] = ""
            case 1:
                tokens[at] += "".join(tokens[other : other + random.randint(1, 12)])
            case 2:
                tokens[at], tokens[other] = tokens[other], tokens[at]
            case 3:
                tokens[at] += random.choice(_ODD)
            case 4:
                return "".join(tokens)[: random.randrange(len(text))]
            case 5 | 6:
                tokens[word] = random.choice(sorted(registry))
            case 7 | 8:
                tokens[word] = tokens[other]
            case _:
                tokens[word] = random.choice(_ODD)
    return "".join(tokens)


def judge(text):
    """Whether the text is accepted. Raises whatever is not a clear refusal."""
    try:
        diagram = cs.from_text(text)
    except cs.FormatError:
        return False
    assert cs.from_text(diagram.to_text()) == diagram, "it does not come back from its own text"
    with contextlib.suppress(cs.CospanError):
        diagram.check()
    return True


@joins(every=2)
def fuzzed_text(program):
    random = plain.Random(program.seed)
    own = program.diagram.to_text()
    for text in (own, own, random.choice(_golden_texts() or [own])):
        damaged = mutant(text, random)
        try:
            judge(damaged)
        except Exception as error:
            error.add_note(f"on the text\n{damaged.encode(errors='backslashreplace').decode()}")
            raise
