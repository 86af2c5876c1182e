"""The evaluator's loop, written out for one plan. On small arrays the loop costs as much as NumPy does.

This is one more domain: its values are the names of variables, and a step writes one line.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cospan.ir.evaluate import Code, evaluate, last_uses

_FIRST_STEP_LINE = 3


class _Lines:
    def __init__(self, code: Code) -> None:
        self.lines: list[str] = []
        self.releases = last_uses(code)

    def apply(self, step: Any, args: Sequence[str]) -> list[str]:
        number, names = len(self.lines), [f"v{wire}" for wire in step.outputs]
        targets = f"[{', '.join(names)}]" if step.several else names[0]
        released = "".join(f"; del v{wire}" for wire in self.releases[number])
        self.lines.append(f"{targets} = f{number}({', '.join(args)}){released}")
        return names


def unrolled(code: Code) -> Callable[..., list[Any]]:
    """What `evaluate` does with steps that have a `function`, which gives one value unless `several`."""
    domain, inputs = _Lines(code), [f"v{wire}" for wire in code.inputs]
    outputs = evaluate(code, domain, inputs)
    lines = [
        "def run(*inputs):",
        f"[{', '.join(inputs)}] = inputs",
        *domain.lines,
        f"return [{', '.join(outputs)}]",
    ]
    scope = {f"f{number}": step.function for number, step in enumerate(code.steps)}
    # A file name inside the package keeps errors from taking these lines for the user's.
    exec(compile("\n ".join(lines), f"{__file__}, unrolled", "exec"), scope)
    run: Callable[..., list[Any]] = scope.pop("run")
    return run


def failed_step(code: Code, error: Exception) -> Any:
    """The step that raised an error, for the frame that called the unrolled function and caught it."""
    assert error.__traceback__ and error.__traceback__.tb_next
    return code.steps[error.__traceback__.tb_next.tb_lineno - _FIRST_STEP_LINE]
