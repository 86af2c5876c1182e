"""Writing a graph of ATen operators as boxes: each by its rule, or else by torch's decomposition of it.

The graph is run on fake tensors, which know their shapes and what memory they share. A wire follows each.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps
from torch.utils._python_dispatch import TorchDispatchMode

from cospan.check.arguments import as_array
from cospan.frontend.control import cond
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.interop.importing.arranging import Scope, note_scope
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.aliasing import Either, Tensor, by_mode
from cospan.interop.pytorch.functions import Backward, own_backward
from cospan.interop.pytorch.modes import MODE, UPDATES, either
from cospan.interop.pytorch.operators.backward import pulled_through_forward
from cospan.interop.pytorch.operators.draws import DRAWS, IN_TRAINING
from cospan.interop.pytorch.operators.recurrent import without_unrolling
from cospan.interop.pytorch.sizes import Sizes, dtype_of_torch, expression
from cospan.interop.pytorch.table import Rule, find_rule, named_arguments
from cospan.ir.op import Op, make_op
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import cast, insist, shape_of, sliced
from cospan.support.errors import CheckError, CospanError, FormatError, Undecidable
from cospan.types.dims import same
from cospan.types.tensors import TensorType

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

ON_NUMBERS: frozenset[Callable[..., Any]] = frozenset((
    operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv, operator.truediv,
    operator.mod, operator.pow, operator.neg, operator.pos, operator.abs, operator.eq, operator.ne,
    operator.lt, operator.le, operator.gt, operator.ge, operator.and_, operator.or_, math.floor, math.ceil,
    math.trunc, torch.sym_int, torch.sym_float, torch.sym_not, torch.sym_min, torch.sym_max, torch.sym_ite,
    torch.sym_sum, torch.sym_sqrt, round,
))  # fmt: skip
"""The Python functions that a graph calls on sizes and tuples."""

_QUESTIONS = frozenset((
    "sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "size", "stride", "numel", "dim",
    "storage_offset", "is_contiguous", "sym_is_contiguous", "is_strides_like_format",
    "is_non_overlapping_and_dense", "is_same_size", "device", "layout",
))  # fmt: skip
_ASSERTIONS = frozenset((
    "_assert_async", "_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range",
    "sym_constrain_range_for_size", "_functional_assert_async", "_linalg_check_errors",
))  # fmt: skip
_UNWRITTEN = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}


class Translation(TorchDispatchMode):  # type: ignore[misc]
    """While it is torch's mode, it is handed the operators that a decomposition calls."""

    def __init__(self, root: Tracer, sizes: Sizes, prefix: str = "") -> None:
        super().__init__()
        self.root, self.sizes, self.prefix = root, sizes, prefix
        self.scopes: list[Scope] = []
        self.modules: set[tuple[str, int]] = set()
        self.claims: list[Any] = []
        self.stored: dict[Tensor, str] = {}
        """The path of each tensor that outlives the call."""
        self.left_out: list[str] = []
        """Why some of what the model does in training is not imported."""
        self.updates = False
        self._trains: bool | None = None
        self._modes: dict[Tensor, bool | None] = {}
        self._tensors: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._fakes: dict[Tensor, torch.Tensor] = {}
        self._calls: dict[str, int] = {}
        self._opening: list[Any] = []

    def bind(self, fake: torch.Tensor, tensor: Tensor) -> None:
        self._tensors[id(fake)] = fake, tensor  # Holding the fake keeps its id from being used again.
        self._fakes.setdefault(tensor, fake)
        self._modes.setdefault(tensor, self._trains)

    def tensor(self, fake: torch.Tensor) -> Tensor:
        if id(fake) not in self._tensors:
            real = getattr(fake, "constant", fake)
            if real is None:
                raise Refusal("uses a tensor that is not in the graph")
            with torch.utils._python_dispatch._disable_current_modes():
                return Tensor(lift(as_array(real).copy()))
        return self._tensors[id(fake)][1]

    def fake(self, tensor: Tensor) -> torch.Tensor | None:
        return self._fakes.get(tensor)

    def statistics(self, mean: Wire) -> tuple[list[Wire], bool] | None:
        """For the running mean of a batch norm that trains: any count of batches, and if it is cumulative."""
        return None

    def draw(self, op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not self._trains or op._opname not in IN_TRAINING:
            raise Refusal("is a random operator that cospan does not have" if self._trains else DRAWS)
        fake, given = op(*args, **keywords), named_arguments(op, args, keywords)
        out, operands = self.sizes.type(fake), {name: self.operand(each) for name, each in given.items()}
        self.bind(fake, Tensor(_conformed(IN_TRAINING[op._opname](out, **operands), out)))
        return fake

    @contextmanager
    def running(self, mode: Any) -> Iterator[None]:
        """Choosing among torch's own kernels would put guards on sizes, such as a batch below 16."""
        with (
            mode,
            torch.no_grad(),
            enable_python_dispatcher(),
            without_unrolling(),
            _ignore_backend_decomps(),
        ):
            yield

    def graph(self, graph: Any, args: Sequence[Any]) -> list[Any]:
        """The outputs of a graph, or of a module that has one."""
        graph = getattr(graph, "graph", graph)
        values = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif node.op != "placeholder":
                given, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "output":
                    return list(given[0]) if isinstance(given[0], tuple | list) else [given[0]]
                self._trains = node.meta.get(MODE, self._trains)
                if self._trains and MODE in node.meta:
                    values[node] = self._training_node(node, given, dict(keywords), values)
                else:
                    values[node] = self._node(node, given, dict(keywords))
        return []

    def _training_node(self, node: Any, args: Sequence[Any], keywords: dict[str, Any], values: Any) -> Any:
        """What cannot be imported gives None, and the model trains with the value that it evaluates with."""
        if any(values[each] is None for each in node.all_input_nodes):
            return None
        try:
            with self.sizes.environment.suppress_guards() if self.sizes.environment else nullcontext():
                return self._node(node, args, keywords)
        except CospanError as error:
            self.left_out.append(error.cause)
            return None

    def _either(self, ours: Any, theirs: Any) -> Any:
        if isinstance(ours, list | tuple):
            return list(map(self._either, ours, theirs or [None] * len(ours)))
        if theirs is None or self.tensor(ours) is self.tensor(theirs):
            return ours
        self.bind(fake := aten.alias.default(ours), Either(self.tensor(ours), self.tensor(theirs)))
        return fake

    def _node(self, node: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        target, (scope, path) = node.target, self._scope(node)
        name = str(target) if hasattr(target, "namespace") else getattr(target, "__name__", str(target))
        place = f"{name} in the module {path!r}" if path else f"{name} in the outermost module"
        self.updates = node.meta.get(UPDATES, False)
        try:
            if isinstance(target, torch._ops.OpOverload):
                result = self.call(target, args, keywords, node.meta.get("val"))
            elif isinstance(target, torch._ops.HigherOrderOperator):
                result = self._higher_order(name, args)
            elif target is own_backward:
                result = self._with_backward(*args)
            elif target is either:
                result = self._either(*args)
            elif target in ON_NUMBERS:
                result = target(*args)
            else:
                raise Refusal("is an operator that cospan does not have")
        except (Refusal, Mismatch) as error:
            kind = FormatError if isinstance(error, Refusal) else CheckError
            raise kind(f"{place} {error.cause}".replace(" : ", ": ", 1)) from None
        except Undecidable as error:
            raise Undecidable(f"{place} needs a fixed size: {error.cause}") from None
        except CospanError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise FormatError(f"{place} cannot be imported: {cause:.300}") from error
        if current() is self.root:
            note_scope(self.root, self.scopes, scope, name.split(".")[-2 if "." in name else 0].strip("_"))
        return result

    def _scope(self, node: Any) -> tuple[Scope, str]:
        """Each call of a module has a key of its own."""
        scope, outer = [], ""
        for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items():
            path = f"{path}.".removeprefix(self.prefix).strip(".")
            if path and path != outer:
                scope.append((path.removeprefix(f"{outer}."), -self._calls.setdefault(key, len(self._calls))))
                outer = path
        self.modules.update(scope)
        return tuple(scope), outer

    def _higher_order(self, name: str, args: Sequence[Any]) -> Any:
        if name == "wrap_with_set_grad_enabled":
            results = self.graph(args[1], args[2:])
            return results if args[0] else [self._detached(each) for each in results]
        if name == "wrap_with_autocast":
            if args[2] and args[0] == "cpu":
                raise Refusal("chooses dtypes as it runs: convert the module with .to(dtype) instead")
            return self.graph(args[4], args[5:])
        if name == "with_effects" and args[1] is aten._linalg_check_errors.default:
            return args[0], None  # Our factorisations raise by themselves.
        if name != "cond":
            raise Refusal("is an operator that cospan does not have")
        test, *branches, operands = args
        if not isinstance(test, torch.Tensor):
            return self.graph(branches[not test], operands)
        fakes: list[Any] = []

        def taken(branch: Any) -> list[Wire]:
            fakes[:] = self.graph(branch, operands)
            return [self.tensor(each).get() for each in fakes]

        flag = emit("reshape", self.tensor(test).get(), shape=())
        for fake, wire in zip(fakes, cond(cast(flag, "bool"), *(partial(taken, each) for each in branches))):
            self.bind(fake, Tensor(wire))
        return fakes

    def traced(self, function: Callable[..., Sequence[Any]], fakes: Sequence[torch.Tensor]) -> Graph[Op]:
        """The graph of a function of tensors like these. Where it gives None, the graph gives 0."""

        def on_wires(*wires: Wire) -> list[Wire]:
            for fake, wire in zip(copies := list(map(torch.empty_like, fakes)), wires):
                self.bind(fake, Tensor(wire))
            results = self._decomposed((None, function), copies, {})
            return [lift(0) if each is None else self.tensor(each).get() for each in results]

        return trace_graph(on_wires, list(map(self.sizes.type, fakes)), definition=True)

    def _with_backward(self, tensors: Sequence[torch.Tensor], backward: Backward) -> list[torch.Tensor]:
        """A box that gives its first operands back, and whose derivative is the function's own."""
        count, results = len(tensors), tensors[: backward.results]

        def pulled(*given: torch.Tensor) -> list[torch.Tensor | None]:
            own = [*[None] * len(results), *backward(*given[:count], *given[count + len(results) :])]
            return own + [None] * (count - len(own))

        wires = list(self.operand(tensors))
        try:
            rule = self.traced(pulled, [*tensors, *results, *results])
        except Exception as error:  # It runs the user's code.
            cause = f"the backward of {backward}, which was not imported: {getattr(error, 'cause', error)}"
            op = make_op("no_derivative", count + 2 * len(results), results=count, cause=cause[:300])
            rule = single(op, op.inputs, op.outputs)
        body = self.traced(lambda *given: given[: len(results)], tensors)
        wires[: len(results)] = (emit("stop_gradient", each) for each in wires[: len(results)])
        fakes = list(map(torch.empty_like, results))
        for fake, wire in zip(fakes, emit_many("custom_vjp", *wires, body=body, rule=rule)):
            self.bind(fake, Tensor(wire))
        return fakes

    def _detached(self, value: Any) -> Any:
        return self.call(aten.detach.default, [value], {}) if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Sequence[Any], keywords: dict[str, Any], known: Any = None) -> Any:
        """Gives the fake results. Those that the graph has recorded are `known`."""
        name = op._opname
        if name in _QUESTIONS:
            return op(*args, **keywords)
        if name in _ASSERTIONS:
            if isinstance(args[0], torch.SymBool):
                self.claims.append(expression(args[0]))
            return None
        if name in ("item", "_local_scalar_dense"):
            number = aten._local_scalar_dense.default(*args)
            if isinstance(number, SYMBOLIC):
                self.sizes.values[expression(number)] = emit("reshape", self.tensor(args[0]).get(), shape=())
            return number
        if (pure := _without_write(op)) is not None:
            return self._in_place(op, pure, args, keywords)
        if found := find_rule(op, named_arguments(op, args, keywords)):
            result = self._apply(op, *found, known, lambda: op(*args, **keywords))
            if result is not NotImplemented:
                return result
        for decomposition in _decompositions(op):
            if (key := (op, decomposition)) not in self._opening:
                result = self._decomposed(key, args, keywords)
                if result is not NotImplemented:
                    return result
        if (result := pulled_through_forward(self, op, args, keywords)) is not None:
            return result
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self.draw(op, args, keywords)
        lacking = f"needs {op}, which is" if self._opening and self._opening[0][0] is not op else "is"
        if torch.Tag.dynamic_output_shape in op.tags:
            raise Refusal(f"{lacking} an operator whose result has a size that depends on the values")
        raise Refusal(f"{lacking} an operator that cospan does not have")

    def _decomposed(self, key: tuple[Any, Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self._opening.append(key)
        try:
            with self:
                return key[1](*args, **keywords)
        finally:
            self._opening.pop()

    def _in_place(self, op: Any, pure: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        rest = dict(list(named_arguments(op, args, keywords).items())[len(args) :])  # Defaults may differ.
        target, result = args[0], self.call(pure, args, rest)
        if torch.Tag.inplace_view in op.tags:
            if not self._opening:  # From here on a graph names the result, but a decomposition does not.
                return result
            self.bind(op(*args, **keywords), self.tensor(result))
            return target
        self.write(target, self.tensor(result).get())
        return target

    def write(self, fake: torch.Tensor, wire: Wire) -> None:
        tensor, wire = self.tensor(fake), _conformed(wire, self.sizes.type(fake))
        for path in filter(None, map(self.stored.get, tensor.bases())):
            raise Refusal(f"writes to {path!r}, but a diagram keeps no state between calls")
        if self._trains is not None and self._modes.get(tensor.base) != self._trains:
            wire = by_mode(tensor.get(), wire) if self._trains else by_mode(wire, tensor.get())
        tensor.set(wire)

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(value).get()
        if isinstance(value, torch.SymBool):
            return bool(value)
        if isinstance(value, SYMBOLIC):
            return self.sizes.number(value)
        if isinstance(value, tuple | list):
            return tuple(map(self.operand, value))
        return dtype_of_torch(value) if isinstance(value, torch.dtype) else value

    def _apply(self, op: Any, rule: Rule, given: dict[str, Any], known: Any, run: Callable[[], Any]) -> Any:
        fakes = run() if known is None or rule.is_view else known
        many = isinstance(fakes, tuple | list)
        parts = list(fakes) if many else [fakes]
        types = [None if each is None else self.sizes.type(each) for each in parts]
        first = next(iter(given.values()))
        options = {name: self.operand(value) for name, value in given.items()}
        x = options.pop(next(iter(given)))
        offered = {"out": types if many else types[0], "context": self, "given": given}
        options |= {name: value for name, value in offered.items() if name in rule.parameters}
        results = rule.function(x, **options)
        if results is NotImplemented:
            return results
        if isinstance(results, Tensor):
            self.bind(fakes := aten.alias.default(first), results)
            return fakes

        def read(port: int, whole: Wire) -> Wire:
            again = rule.function(whole, **options)
            return _shaped(again[port] if many else again, types[port])

        for port, (fake, wire) in enumerate(zip(parts, results if many else [results])):
            if fake is None or wire is None or fake is first:
                continue
            wire = _conformed(wire, types[port])
            if rule.is_view and torch._C._is_alias_of(fake, first):
                write = rule.write and partial(rule.write, **options)
                self.bind(fake, Tensor(wire, self.tensor(first), partial(read, port), write))
            else:
                self.bind(fake, Tensor(wire))
        return fakes


def _shaped(wire: Wire, type: TensorType | None) -> Wire:
    """Where torch has simplified a size by a guard, that is the size from here on."""
    assert type is not None
    if len(shape_of(wire)) != len(type.shape):
        raise Refusal(f"gives {wire.type} here, but {type} in torch")
    for axis, (ours, theirs) in enumerate(zip(shape_of(wire), type.shape)):
        if not same(ours, theirs):
            for pair in ((ours, theirs), (theirs, ours)):
                insist(*pair, f"gives {wire.type} here, but {type} in torch")
            wire = sliced(wire, axis, 0, theirs)
    return wire


def _conformed(wire: Wire, type: TensorType | None) -> Wire:
    assert type is not None
    return _shaped(cast(wire, type.dtype), type)


@cache
def _without_write(op: Any) -> Any:
    """For an operator that writes its result into its first operand, the one that returns it."""
    arguments, name = op._schema.arguments, op._opname
    if not arguments or not arguments[0].is_write or op.namespace != "aten":
        return None
    wanted = [(each.name, str(each.type)) for each in arguments[1:]]
    for other in (_UNWRITTEN.get(name, name.removesuffix("_")), f"{name}functional"):
        packet = getattr(aten, other, None) if other != name else None
        for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
            if [(each.name, str(each.type)) for each in overload._schema.arguments[1:]] == wanted:
                return overload
    return None


@cache
def _decompositions(op: Any) -> list[Callable[..., Any]]:
    if not torch._C._dispatch_has_kernel(op.name()):  # One of TorchScript's, such as printing or saving.
        return []
    if op.namespace == "prims":
        return [op.impl_aten]
    found = [op.decompose] if op._can_decompose() else []
    is_draw = torch.Tag.nondeterministic_seeded in op.tags and not op._opname.endswith("dropout")
    return found + ([decomposition_table[op]] if op in decomposition_table and not is_draw else [])
