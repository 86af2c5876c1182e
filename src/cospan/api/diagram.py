"""The diagram that users hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import cospan.library  # noqa: F401 (declares the definitions, and what NumPy's functions do on wires)
import cospan.pipeline as pipeline
from cospan.api.keywords import input_names
from cospan.backends.backend import Options
from cospan.backends.executable import Compiled
from cospan.check.arguments import in_order
from cospan.check.check import check, elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.naming import (
    contains,
    name_layers,
    new_identity,
    require_distinct_layers,
    with_new_identities,
)
from cospan.check.parameters import flatten, initial_values, loads
from cospan.check.parts import name_layers_among, note_places, relocated
from cospan.check.paths import checked_paths
from cospan.dialects.dialect import Source
from cospan.dialects.ragged.values import of_examples
from cospan.dialects.secure import placing
from cospan.frontend.building import is_tracing
from cospan.frontend.tracer import inline
from cospan.frontend.wire import Wire, has_wires
from cospan.graph import terms
from cospan.graph.collector import importing
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.terms import Term
from cospan.ir.objects import canonical
from cospan.ir.op import Op, distinct_ops, make_op
from cospan.ir.program import Signature
from cospan.ir.structure import call_op, is_scope, one_box
from cospan.passes.parameters import OPEN_PARAMS
from cospan.support.errors import CheckError, Origin, caller, counted
from cospan.types.patterns import share_bounds
from cospan.types.placements import Placement, as_placement
from cospan.types.results import Like, Result
from cospan.types.tensors import Type, as_type

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from cospan.analysis.summary import Summary
    from cospan.api.arrays import Arrays
    from cospan.draw.drawing import FilePath, PageStyle, Style
    from cospan.draw.picture import Page, Picture
    from cospan.frontend.text.document import Document
    from cospan.passes.rewriting.rules import RewriteRule
    from cospan.passes.rewriting.theories import TheoryName

Params = Mapping[str, Any] | None

_new = object.__new__


class Diagram:
    """An immutable program: boxes joined by wires, with ordered inputs and outputs.

    `f >> g` feeds the outputs of `f` to `g`, and `f @ g` puts them side by side. `==` is isomorphism.
    """

    __array_ufunc__ = None  # So that `array @ diagram` reaches us, and gets a message.

    _term: Term[Op]
    _name: str | None = None

    def __init__(self, graph: Graph[Op] | Term[Op], name: str | None = None) -> None:
        self._term = terms.leaf(graph) if isinstance(graph, Graph) else graph
        self._name = name

    @property
    def graph(self) -> Graph[Op]:
        """The open hypergraph."""
        graph = self._term.graph
        return graph if graph.wire_labels is None else canonical(graph)

    @property
    def dom(self) -> tuple[str | Type | None, ...]:
        """The object on each input: its name, its type, or None where nothing says."""
        from cospan.passes.rewriting.nested import boundary

        return boundary(self.graph)[0]

    @property
    def cod(self) -> tuple[str | Type | None, ...]:
        """The object on each output, as for `dom`."""
        from cospan.passes.rewriting.nested import boundary

        return boundary(self.graph)[1]

    @property
    def name(self) -> str | None:
        """The name of the traced function, layer or definition that this is, if any."""
        return self._name

    @property
    def inputs(self) -> int:
        """How many wires go in."""
        return self._term.inputs

    @property
    def outputs(self) -> int:
        """How many wires come out."""
        return self._term.outputs

    @property
    def boxes(self) -> tuple[Op, ...]:
        """The boxes, each with a `.name`, `.kind` and `.attrs`. A definition is one box."""
        return without_scopes(name_layers(self.graph)).labels

    def __rshift__(self, other: Diagram) -> Diagram:
        if not isinstance(other, Diagram):
            if hasattr(other, "as_rule"):  # A proof composes with a diagram on either side.
                return NotImplemented
            raise _not_a_diagram(">>", other)
        first, second = self._term, other._term
        if first.outputs != second.inputs:
            left, right = self._title("the left side"), other._title("the right side")
            gives, takes = counted(first.outputs, "wire"), counted(second.inputs, "wire")
            raise CheckError(f"{left} gives {gives}, but {right} takes {takes}")
        result = _new(Diagram)
        result._term = terms.then(first, second, caller())
        return result

    def __matmul__(self, other: Diagram) -> Diagram:
        if not isinstance(other, Diagram):
            if hasattr(other, "as_rule"):
                return NotImplemented
            raise _not_a_diagram("@", other)
        result = _new(Diagram)
        result._term = terms.beside(self._term, other._term, caller())
        return result

    def __rrshift__(self, other: object) -> Diagram:
        raise _not_a_diagram(">>", other)

    def __rmatmul__(self, other: object) -> Diagram:
        raise _not_a_diagram("@", other)

    def _title(self, otherwise: str) -> str:
        return self.name or otherwise

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Diagram):
            return NotImplemented
        return name_layers(self.graph) == name_layers(other.graph)

    def __hash__(self) -> int:
        return hash(name_layers(self.graph))

    def __reduce__(self) -> tuple[Any, ...]:
        from cospan.api.declarations import unpickled

        return unpickled, (Diagram, self.graph, self.name)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Diagram:
        """An equal diagram whose layers are new objects, so that they share no weights with these."""
        graph = with_new_identities(self.graph, memo.setdefault(with_new_identities, {}))
        return self if graph is self.graph else Diagram(graph, self.name)

    def __repr__(self) -> str:
        size = self._term.size
        name = f" {self.name}" if self.name else ""
        return f"<Diagram{name}: {self.inputs} -> {self.outputs}, {size} {'box' if size == 1 else 'boxes'}>"

    def __str__(self) -> str:
        """A model is shown as a tree of its layers."""
        from cospan.analysis.tree import is_block, tree

        if not contains(self.graph, is_block) or not self.graph.is_function:
            return repr(self)
        return tree(self.graph, repr(self))

    def typed(self, *types: Any, results: Any = None) -> Diagram:
        """The diagram with declared input types, and `results` if given. Their dims are fresh at each use."""
        given = declared_types(self, types)
        if results is not None:
            results = tuple(map(as_type, results if isinstance(results, tuple | list) else [results]))
            if len(results) != self.outputs:
                raise CheckError(f"{len(results)} results are declared for {counted(self.outputs, 'wire')}")
            both = share_bounds((*given, *results))
            given, results = both[: len(given)], both[len(given) :]
        graph = self.graph
        if has_deferred(graph):
            graph = elaborate(Checker(draft=True, open_ended=True).graph(graph, given, tolerant=True))
        return boxed(call_op(graph, declared=given, results=results), self.name, caller())

    def named(self, name: str) -> Diagram:
        """The diagram closed into one box, with `name` before the paths of its parameters."""
        # Only weights tell apart two layers that are otherwise equal.
        has_weights = loads(self.graph) or has_deferred(self.graph)
        layer = (vars(self).setdefault("_identity", new_identity()), "") if has_weights else None
        op = call_op(self.graph, name=checked_name(name), prefix=name, layer=layer)
        return boxed(op, name, caller())

    def open_params(self) -> Diagram:
        """The diagram with its parameters as one more input, the first: a dict by path."""
        return boxed(
            make_op(OPEN_PARAMS, self.inputs + 1, self.outputs, opened=self.graph), self.name, caller()
        )

    def training(self, *, frozen: str | Iterable[str] = ()) -> Diagram:
        """The diagram as it trains, from `(*inputs, seed, statistics)` to `(*outputs, statistics)`.

        Each dropout draws from the seed. Each batch norm normalises by its batch, unless its statistics are
        `frozen`. It reads them from a dict by path, such as the parameters, and the next ones come out.
        """
        from cospan.passes.training import TRAINING

        if [op.operation for op in self.graph.labels] == [OPEN_PARAMS]:
            opened = Diagram(self.graph.labels[0]["opened"], self.name)
            if opened.open_params() == self:
                return opened.training(frozen=frozen).open_params()
        op = make_op(TRAINING, self.inputs + 2, body=self.graph, frozen=checked_paths("frozen", frozen))
        return boxed(op, self.name, caller())

    def dagger(self) -> Diagram:
        """The mirror image: inputs and outputs exchanged."""
        return Diagram(self.graph.dagger())

    def adjoint(self) -> Diagram:
        """The diagram backwards, with each free box turned round. It contracts as the conjugate transpose."""
        from cospan.ir.adjoints import adjoint

        graph = adjoint(self.graph)
        return Diagram(graph, graph.labels[0].name if self.name and len(graph.boxes) == 1 else None)

    def check(self, *types: Any, params: Params = None) -> Signature:
        """Proves the diagram well typed for all sizes. With no types, it infers the most general ones."""
        source = Source(self.graph, declared_types(self, types) if types else (), params)
        return pipeline.checked(source).signature

    def init(self, seed: int = 0, *types: Any, params: Params = None) -> dict[str, NDArray[Any]]:
        """The parameters by path: those in `params` as they are, and the others fresh.

        `types` are for layers inside a function that waits for them.
        """
        graph = self.graph
        if types or has_deferred(graph):
            graph = check(graph, declared_types(self, types) if types else ()).graph
        graph = name_layers(graph)
        require_distinct_layers(graph)
        values = initial_values(
            loads(graph), seed, {} if params is None else relocated(graph, flatten(params))
        )
        note_places(graph)
        return values

    def paths(self, pattern: str = "*") -> list[str]:
        """The paths that a pattern matches, the outermost where matches nest. `*` is any text."""
        from cospan.passes.editing import selection

        return selection.paths(self.graph, pattern)

    def __getitem__(self, path: str) -> Diagram:
        """The layer at a path. It runs with the parameters of the whole."""
        from cospan.passes.editing.cutting import excerpt

        op = excerpt(self.graph, path)
        return boxed(op, None if is_scope(op) else op.name, caller())

    __iter__ = None  # Python would otherwise count through `__getitem__`.

    def replace(self, changes: Mapping[str, Diagram | Callable[[Diagram], Diagram]]) -> Diagram:
        """The diagram with another at each path: the one given, or what a function makes of the old one."""
        from cospan.passes.editing.replacing import replace

        if not isinstance(changes, Mapping):
            raise CheckError(f"replace takes a dict by path, not {changes!r:.80}")
        return self._changed(replace(self.graph, {key: _change(key, new) for key, new in changes.items()}))

    def tap(self, *patterns: str) -> Diagram:
        """The diagram with one more output, the last: a dict of the values at these paths."""
        from cospan.passes.editing.taps import tap

        return Diagram(tap(self.graph, patterns), self.name)

    def patch(self, *patterns: str) -> Diagram:
        """The diagram with one more input, the last: a dict to use in place of the values at these paths."""
        from cospan.passes.editing.taps import patch

        return Diagram(patch(self.graph, patterns), self.name)

    def split(self, path: str) -> tuple[Diagram, Diagram]:
        """What computes the layer at a path, and the rest. The first `>>` the second computes the whole."""
        from cospan.passes.editing.cutting import split

        before, after = split(self.graph, path)
        return Diagram(before), Diagram(after)

    @overload
    def __call__(self, x: Like, /, *args: object, params: Params = None) -> Like: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, x: object, y: Like, /, *args: object, params: Params = None) -> Like: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: object, params: Params = None) -> Result: ...
    def __call__(self, *args: Any, params: Params = None, **inputs: object) -> object:
        """Runs the diagram on arrays, or adds it to the trace that the arguments are wires of."""
        if inputs:
            args = in_order(input_names(self.graph), args, inputs)
        if has_wires(args) or has_wires(params) or self._belongs_in_trace(args, params):
            graph = self.graph if params is None else self.open_params().graph
            results = inline(graph, args if params is None else (params, *args))
            return results[0] if len(results) == 1 else tuple(results)
        return pipeline.call(self.graph, self._name, args, params)

    def _belongs_in_trace(self, args: Sequence[Any], params: object) -> bool:
        return params is None and is_tracing() and (not args or bool(loads(self.graph)))

    def compile(
        self,
        *types: Any,
        params: Params = None,
        state: Mapping[int, int] | None = None,
        threads: int | None = None,
        device: str | None = None,
        optimize: bool = True,
        reorder: bool = False,
        fast_math: bool = False,
    ) -> Compiled:
        """One native program for all the sizes that the types allow, with the parameters bound.

        `state={input: output}` feeds an output back to an input, in buffers that the result owns. `reorder`
        and `fast_math` are those of `optimize`, and `fast_math` also fuses multiply-adds anywhere.
        Types that are neither given nor declared are taken from the first call with each dtype and rank.
        """
        with importing():
            from cospan.api.compiling import compile_for

        declared = declared_types(self, of_examples(types)) if types else ()
        source = Source(self.graph, declared, {} if params is None else params)
        options = Options(params, state, threads, optimize, reorder, fast_math, show=Diagram)
        if not types and not state and any(type.is_generic for type in source.checked.inputs):
            from cospan.api.waiting import CompiledOnCall, snapshot

            kept = snapshot(source.params)

            def later(found: Sequence[Type]) -> Compiled:
                return compile_for(
                    device, Source(self.graph, found, kept), self.name, replace(options, params=kept)
                )

            compiled: Compiled = CompiledOnCall(source.checked.signature, later)
        else:
            compiled = compile_for(device, source, self.name, options)
        compiled.names = [
            name for port, name in enumerate(input_names(self.graph)) if port not in (state or ())
        ]
        return compiled

    def draw(
        self,
        path: FilePath | Type | Mapping[str, object] | None = None,
        *types: object,
        params: Params = None,
        inputs: tuple[object, ...] | None = None,
        **options: Unpack[Style],
    ) -> Picture:
        """The picture, also written to `path` if given: .svg, .png, .pdf, .dot, .tex or .html.

        `depth` opens that many levels of definitions, and `expand` those with a name or a dotted path.
        `fold=False` shows equal layers one by one. `direction` is "right" or "down". Rows wrap at `width`
        pixels, and what lies beyond `max_boxes` is summarised. Given `inputs`, a page shows their values.

        `style` gives the boxes of a name or path a "shape", "color", "label" or "latex", and `highlight`
        picks some out. `group` makes one box of runs such as convolution, norm, relu. `theme` is "light",
        "dark" or "grey". `as_written` shows the composition as typed. `engine="graphviz"` uses Graphviz.
        """
        from cospan.draw import drawing, explorer

        notes = explorer.Notes(self.name, "dark" if options.get("theme") == "dark" else None)
        return drawing.draw(self.graph, path, types, params, inputs, self._term, notes, **options)

    def explore(
        self,
        *inputs: object,
        params: Params = None,
        color: Literal["cost", "flops", "bytes", "parameters", "time"] | Mapping[str, float] | None = None,
        theme: Literal["light", "dark"] | None = None,
        title: str | None = None,
        **options: Unpack[PageStyle],
    ) -> Page:
        """A page on which blocks open and close. Given inputs, it shows the value on each wire.

        `color` shades the boxes by a cost, by their measured time, or by numbers for paths and patterns.
        """
        from cospan.draw import drawing

        return drawing.explore(self.graph, inputs, params, title or self.name, color, theme, **options)

    def _repr_svg_(self) -> str:
        from cospan.draw import drawing

        return drawing.inline(self.graph)

    def to_arrays(self) -> Arrays:
        """The open hypergraph as a dict of flat arrays, which `cs.from_arrays(**arrays)` takes."""
        from cospan.api.arrays import to_arrays

        return to_arrays(self.graph)

    def to_text(self) -> str:
        """The diagram in the text format, which `cs.from_text` reads."""
        from cospan.frontend.text.writer import write

        return write(self._document({}))

    def _document(self, params: dict[str, NDArray[Any]]) -> Document:
        from cospan.frontend.text.document import Document

        graph = name_layers_among(self.graph, params)
        require_distinct_layers(graph)
        return Document(graph, self.name, params)

    def rewrite(
        self,
        *rules: RewriteRule | Iterable[RewriteRule],
        max_steps: int | None = None,
        theory: TheoryName | None = None,
    ) -> Diagram:
        """The diagram after applying the rules until none matches.

        More than `max_steps` rewrites are an error. A `theory` says more than the boxes do, as in `prove`.
        """
        from cospan.passes.rewriting.rules import rewrite

        return self._changed(rewrite(self.graph, rules, max_steps, theory))

    def _changed(self, graph: Graph[Op]) -> Diagram:
        """What this has become. A function keeps its name, but a box that was replaced does not."""
        if graph is self.graph:
            return self
        is_one_box = [op.name for op in self.graph.labels[:2]] == [self.name]
        return Diagram(graph, None if is_one_box and self.graph.labels[0].kind != "call" else self.name)

    def summary(self, *types: object, params: Params = None, depth: int = 0, fold: bool = True) -> Summary:
        """A table of parameters, FLOPs and bytes by layer. `depth` opens so many levels of named boxes.

        Equal blocks in a row are shown once, with the figures of one, unless `fold` is False.
        """
        from cospan.analysis.summary import summary

        return summary(self.graph, declared_types(self, types) if types else (), params, depth, fold)

    def on(self, placement: Placement | str) -> Diagram:
        """The diagram, computed on a placement."""
        return Diagram(placing.on(self.graph, as_placement(placement)), self.name)


class Configurable(Diagram):
    """A diagram whose call takes keywords too. Given only those, it gives another diagram."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __call__(self, x: Like, /, *args: object, **keywords: object) -> Like: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, x: object, /, *args: object, **keywords: object) -> Result: ...
        @overload
        def __call__(self, /, *, params: Params = None) -> Result: ...
        @overload
        def __call__(self, /, **keywords: object) -> Diagram: ...
        def __call__(self, /, *args: Any, **keywords: Any) -> object: ...


def boxed(op: Op, name: str | None = None, origin: Origin | None = None) -> Diagram:
    """The diagram of one box."""
    return Diagram(one_box(op, origin), name)


def _change(path: str, new: Diagram | Callable[[Diagram], Diagram]) -> Callable[[Graph[Op]], Graph[Op]]:
    def change(old: Graph[Op]) -> Graph[Op]:
        name = old.labels[0].name if len(old.boxes) == 1 else None
        cause = f"{path!r} is replaced by a diagram, or by a function from the old diagram to one"
        hint = "make a function on arrays a diagram with cs.trace"
        try:
            image: object = new if isinstance(new, Diagram) or not callable(new) else new(Diagram(old, name))
        except (TypeError, AttributeError) as error:
            if "'Diagram'" not in str(error):
                raise
            raise CheckError(f"{cause}; {hint}", details=[str(error)]) from error
        if not isinstance(image, Diagram):
            raise CheckError(f"{cause}, not by {image!r:.80}; {hint}")
        return image.graph

    return change


def declared_types(diagram: Diagram, types: Sequence[Any]) -> tuple[Type, ...]:
    """The types that a user gives for a diagram's inputs."""
    if len(types) != diagram.inputs:
        takes = f"{diagram._title('the diagram')} takes {counted(diagram.inputs, 'wire')}"
        raise CheckError(f"{takes}, but is given {counted(len(types), 'type')}")
    return share_bounds(list(map(as_type, types)))


def without_scopes(graph: Graph[Op]) -> Graph[Op]:
    """The graph with the boxes that only declare types opened."""
    if not any(map(is_scope, distinct_ops(graph))):
        return graph
    return substitute(
        graph, lambda _, box: without_scopes(box.label["body"]) if is_scope(box.label) else None
    )


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name.strip("/"):
        raise CheckError(f"a name is a string that is not empty, not {name!r:.80}")
    return name


def _not_a_diagram(sign: str, other: object) -> CheckError:
    what = "a traced wire" if isinstance(other, Wire) else f"a value of type {type(other).__name__}"
    if sign == "@" and hasattr(other, "__array__"):
        hint = "@ is side by side on diagrams, and the matrix product on wires; to apply a diagram, call it"
    elif isinstance(other, type) and issubclass(other, Diagram):
        what, hint = f"the class {other.__name__}", f"call it first, as in {other.__name__}(...)"
    elif any(kind.__module__ == "torch.nn.modules.module" for kind in type(other).__mro__):
        what = f"the torch module {type(other).__name__}"
        hint = "import it first, with diagram, params = cs.from_torch(module, *types)"
    else:
        hint = "make a function a diagram with cs.trace" if callable(other) else "to apply a diagram, call it"
    return CheckError(f"{sign} joins two diagrams, but one side is {what}: {hint}")
