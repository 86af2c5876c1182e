"""Paint a figure as TikZ that plain pdfLaTeX compiles, with no package but `tikz`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from cospan.draw.marks import Circle, Figure, Mark, Path, Point, Rect, Text

_POINTS_PER_PIXEL = 0.75
_LONGEST_SIDE = 14_000.0
"""In points. TeX refuses any length over 16,383."""

_GREEK = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "ζ": "zeta",
    "η": "eta", "θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu",
    "ν": "nu", "ξ": "xi", "π": "pi", "ρ": "rho", "σ": "sigma", "τ": "tau",
    "υ": "upsilon", "φ": "varphi", "χ": "chi", "ψ": "psi", "ω": "omega", "Γ": "Gamma",
    "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma",
    "Φ": "Phi", "Ψ": "Psi", "Ω": "Omega",
}  # fmt: skip
_SIGNS = {
    "×": "times", "÷": "div", "·": "cdot", "…": "ldots", "≤": "leq", "≥": "geq", "≠": "neq", "→": "to",
    "∂": "partial", "∇": "nabla", "†": "dagger", "⊗": "otimes", "⊕": "oplus", "∘": "circ", "∞": "infty",
    "\\": "backslash", "{": "{", "}": "}", "~": "sim", "⇒": "Rightarrow", "≅": "cong",
    "∑": "sum", "∏": "prod", "∫": "int", "√": "surd", "±": "pm", "≈": "approx", "≡": "equiv", "∈": "in",
    "∀": "forall", "∃": "exists", "¬": "neg", "∧": "wedge", "∨": "vee", "∩": "cap", "∪": "cup", "⊙": "odot",
    "⊤": "top", "⊥": "bot", "←": "leftarrow", "↦": "mapsto", "⟨": "langle", "⟩": "rangle", "ℓ": "ell",
    "ϕ": "phi", "ϵ": "epsilon", "µ": "mu", "ħ": "hbar", "∗": "ast", "⋆": "star", "•": "bullet",
}  # fmt: skip
_ESCAPES = {
    **{character: f"$\\{name}$" for character, name in (_GREEK | _SIGNS).items()},
    **{character: "\\" + character for character in "#%&"},
    **{character: f"${character}$" for character in "<>|"},
    # The typewriter font has these as they are typed, in every font encoding.
    **{character: f"\\texttt{{\\char{ord(character)}}}" for character in '"^$_'},
    "−": "$-$",
    "–": "--",
    "′": "$'$",
    "-": "{-}",
    "`": "{`}",
    "'": "{'}",
    " ": "\\ ",
}
_SCRIPTS = {"<sub>": "textsubscript", "<super>": "textsuperscript"}
_STEPS = {1: "-- {}", 3: ".. controls {} and {} .. {}"}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u0327": "c"}


def _escape(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return _drawn(character)


def _drawn(character: str) -> str:
    """A character that pdfLaTeX lacks, as its outline in an installed font."""
    from cospan.draw import glyphs

    if (outline := glyphs.character(character)) is None:
        return f"{{\\tiny U+{ord(character):04X}}}"
    steps = []
    for start, *strokes in outline.contours:
        points = [[f"({x:.3f},{y:.3f})" for x, y in stroke] for stroke in (start, *strokes)]
        steps += [points[0][0], *(_STEPS[len(stroke)].format(*stroke) for stroke in points[1:]), "-- cycle"]
    path = " ".join([*steps, f"(0,0) ({max(outline.right + 0.05, 0.3):.3f},0)"])
    return f"\\tikz[baseline=0pt, x=0.9em, y=-0.9em, sharp corners]\\fill {path};"


def _escaped(text: str) -> str:
    def script(character: str) -> str | None:
        return _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0])

    parts = []
    for command, run in groupby(unicodedata.normalize("NFC", text), script):
        plain = "".join(map(_escape, unicodedata.normalize("NFKC" if command else "NFC", "".join(run))))
        parts.append(f"\\{command}{{{plain}}}" if command else plain)
    return "".join(parts)


def _words(mark: Text) -> str:
    return f"${mark.latex}$" if mark.latex else _escaped(mark.text)


def _bounds(mark: Rect | Circle | Path) -> tuple[float, float, float, float]:
    if isinstance(mark, Rect):
        return mark.x, mark.y, mark.x + mark.width, mark.y + mark.height
    if isinstance(mark, Circle):
        return mark.x - mark.radius, mark.y - mark.radius, mark.x + mark.radius, mark.y + mark.radius
    xs, ys = zip(mark.start, *(segment[-1] for segment in mark.segments))
    return min(xs), min(ys), max(xs), max(ys)


class _Painter:
    """Boxes become named nodes, wires end on their anchors, and every look becomes a style."""

    def __init__(self, figure: Figure) -> None:
        self.scale = min(_POINTS_PER_PIXEL, _LONGEST_SIDE / max(figure.width, figure.height))
        self.colours: dict[str, str] = {}
        self.styles: dict[tuple[str, str], str] = {}
        self.counts: Counter[str] = Counter()
        self.sides: dict[tuple[str, int], list[tuple[str, float, float]]] = {}
        """By a side and where it lies: each node that has that side there, and the side's two ends."""
        self.centres: dict[str, str] = {}

    def length(self, pixels: float) -> str:
        return f"{round(pixels * self.scale, 2) + 0.0:.2f}".rstrip("0").rstrip(".")

    def point(self, point: Point) -> str:
        return f"({self.length(point[0])},{self.length(point[1])})"

    def numbered(self, name: str, gap: str) -> str:
        self.counts[gap + name] += 1
        return name if (count := self.counts[gap + name]) == 1 else f"{name}{gap}{count}"

    def colour(self, code: str) -> str:
        return self.colours.setdefault(code, f"cospan{len(self.colours)}")

    def style(self, kind: str, options: Sequence[str]) -> str:
        if (key := (kind, ", ".join(options))) not in self.styles:
            self.styles[key] = self.numbered(f"cs {kind}", " ")
        return self.styles[key]

    def look(self, mark: Rect | Circle | Path, *more: str) -> str:
        options = [*more, *([f"fill={self.colour(mark.fill)}"] if mark.fill else [])]
        if mark.stroke:
            options.append(f"draw={self.colour(mark.stroke)}, line width={self.length(mark.weight)}pt")
        if not isinstance(mark, Circle) and mark.dash:
            runs = [f"{('on', 'off')[i % 2]} {self.length(run)}pt" for i, run in enumerate(mark.dash)]
            options.append(f"dash pattern={' '.join(runs)}")
        if isinstance(mark, Rect):
            radius = min(mark.radius, mark.width / 2, mark.height / 2)
            options.append(f"rounded corners={self.length(radius)}pt")
        return self.style(mark.role or mark.part, options)

    def font(self, mark: Text) -> str:
        size, leading = self.length(mark.size * (0.92 if mark.latex else 1.08)), self.length(mark.height)
        return f"\\fontsize{{{size}}}{{{leading}}}\\sffamily" + "\\bfseries" * mark.bold

    def lettering(self, mark: Text) -> str:
        kind = "math" if mark.latex else "name" if mark.size >= 12 else "note"
        return self.style(kind, [f"text={self.colour(mark.colour)}", f"font={self.font(mark)}"])

    def node(self, mark: Rect | Circle | Path, lines: Sequence[Text]) -> str:
        """A box with the text in it. Its name has only what TikZ allows in one."""
        words = re.findall(r"[A-Za-z0-9]+", unicodedata.normalize("NFKC", mark.name))
        name = self.numbered("_".join(words)[:40] or mark.role or mark.part, "-")
        left, top, right, bottom = _bounds(mark)
        x, y = (left + right) / 2, (top + bottom) / 2
        self.centres[self.point((x, y))] = name
        for side, at in (("west", left), ("east", right), ("north", top), ("south", bottom)):
            ends = (top, bottom) if side in ("west", "east") else (left, right)
            self.sides.setdefault((side, round(10 * at)), []).append((name, *ends))
        options = [
            f"minimum width={self.length(right - left)}pt",
            f"minimum height={self.length(bottom - top)}pt",
        ]
        if isinstance(mark, Path):
            corners = [self.point((a - x, b - y)) for *_, (a, b) in mark.segments]
            return (
                f"\\node[{', '.join(options)}] ({name}) at {self.point((x, y))} {{}};\n"
                f"\\path[{self.look(mark)}, shift={{({name})}}] {' -- '.join(corners)} -- cycle;"
            )
        options.insert(0, self.look(mark, "circle" if isinstance(mark, Circle) else "rectangle"))
        options += [self.lettering(line) for line in lines[:1]] + ["align=center"] * (len(lines) > 1)
        text = "\\\\".join(
            f"{{\\color{{{self.colour(line.colour)}}}{self.font(line)} {_words(line)}}}"
            if i
            else _words(line)
            for i, line in enumerate(lines)
        )
        return f"\\node[{', '.join(options)}] ({name}) at {self.point((x, y))} {{{text}}};"

    def end(self, point: Point) -> str:
        """Where a wire ends, by a node if it ends on one, so that it follows when the node is moved."""
        if name := self.centres.get(self.point(point)):
            return f"({name}.center)"
        for side, axis in (("west", 0), ("east", 0), ("north", 1), ("south", 1)):
            for name, first, last in self.sides.get((side, round(10 * point[axis])), ()):
                if first <= (along := point[1 - axis]) <= last:
                    shift = self.length((along - (first + last) / 2) * (1 if axis else -1))
                    moved = f"[{'yx'[axis]}shift={shift}pt]" * (shift != "0")
                    return f"({moved}{name}.{side})"
        return self.point(point)

    def command(self, mark: Mark) -> str:
        if isinstance(mark, Text):
            anchor, at = ("base west" if mark.flush else "base", mark.anchor)
            if mark.latex:
                anchor, at = "center", (mark.x, mark.y)
            return f"\\node[{self.lettering(mark)}, anchor={anchor}] at {self.point(at)} {{{_words(mark)}}};"
        start = f"\\path[{self.look(mark)}]"
        if isinstance(mark, Circle):
            return f"{start} {self.point(mark[:2])} circle[radius={self.length(mark.radius)}pt];"
        if isinstance(mark, Rect):
            return f"{start} {self.point(mark[:2])} rectangle {self.point(_bounds(mark)[2:])};"
        steps = [self.end(mark.start)]
        for index, segment in enumerate(mark.segments, 1):
            last = (self.end if index == len(mark.segments) else self.point)(segment[-1])
            steps.append(_STEPS[len(segment)].format(*map(self.point, segment[:-1]), last))
        return f"{start} {' '.join(steps)};"


def to_tikz(figure: Figure) -> str:
    """A `tikzpicture`, to `\\input` into a paper."""
    painter = _Painter(figure)
    boxes: list[tuple[Rect | Circle | Path, list[Text]]] = []
    under: list[Mark] = []
    over: list[Mark] = []
    for mark in figure.marks:
        if isinstance(mark, Text):
            left, top, right, bottom = _bounds(boxes[-1][0]) if boxes else (0, 0, 0, 0)
            is_inside = left < mark.x < right and top < mark.y < bottom and not isinstance(boxes[-1][0], Path)
            (boxes[-1][1] if is_inside else over).append(mark)
        elif mark.part in ("box", "dot"):
            boxes.append((mark, []))
        else:
            (over if mark.part == "corner" else under).append(mark)
    commands = [
        "% Boxes",
        *(painter.node(*box) for box in boxes),
        "% Paper, frames and wires",
        "\\begin{pgfonlayer}{cospan}",
        *map(painter.command, under),
        "\\end{pgfonlayer}",
        "% Labels",
        *map(painter.command, over),
    ]
    lines = [
        "\\begin{tikzpicture}[x=1pt, y=-1pt, line cap=round, line join=round, inner sep=0pt, outer sep=0pt,",
        *(f"  {name}/.style={{{options}}}," for (_, options), name in painter.styles.items()),
        "]",
        "\\pgfdeclarelayer{cospan}\\pgfsetlayers{cospan,main}",
        *(f"\\definecolor{{{name}}}{{HTML}}{{{code[1:].upper()}}}" for code, name in painter.colours.items()),
        *commands,
        "\\end{tikzpicture}",
    ]
    return "\n".join(lines) + "\n"


def to_latex(figure: Figure) -> str:
    """A whole document, on a page cut to the picture."""
    has_math = any(isinstance(mark, Text) and mark.latex for mark in figure.marks)
    return (
        "\\documentclass{article}\n"
        + "\\usepackage{amsmath,amssymb}\n" * has_math
        + "\\usepackage{tikz}\n\\begin{document}\n\\setbox0\\hbox{%\n"
        f"{to_tikz(figure).rstrip()}}}\n"
        "\\ifdefined\\pdfpagewidth \\pdfpagewidth\\wd0 \\pdfpageheight\\ht0\n"
        "\\else \\pagewidth\\wd0 \\pageheight\\ht0 \\fi\n"
        "\\hoffset-1in \\voffset-1in \\shipout\\box0\n\\end{document}\n"
    )
