"""A decoder at one set of weights, compiled to give the logits of the token after each of some texts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import cast

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import CheckError, Compiled, Diagram, Dim, TensorType
from cospan.check.check import check
from cospan.graph.collector import paused_collector
from cospan.ir.program import Program
from cospan.models.incremental import Step, derive_step
from cospan.models.pretrained import Weights
from cospan.models.tables import Tables
from cospan.nn.layer import body_of
from cospan.pipeline import opened
from cospan.types.patterns import Bindings, symbols_of
from cospan.types.tensors import DType, Type, map_parts

Texts = Sequence[Sequence[int]]
Others = Sequence[Sequence[NDArray[np.generic]]]
"""For each text, the model's inputs before it."""
Logits = Sequence[NDArray[np.float32]] | NDArray[np.float32]

_PREFILL = 512
"""The most tokens in one step, which bounds the memory for long prompts."""

_WINDOW = 32
"""The cache is read in multiples of this, so that most steps have the shapes of the one before."""

_DEVICE_WINDOW = 256
"""The same for a framework's compiler, which may compile anew for each shape."""

_FIRST_ROOM = 256


class _Cache:
    """A compiled step owns its cache, so texts that are written at once each take their own."""

    def __init__(self, compiled: Compiled, is_batched: bool) -> None:
        self.compiled, self.is_batched = compiled, is_batched
        self.capacity = 0
        self.ids: list[int] = []
        """The text that it holds for a later one to go on from."""

    def shared_with(self, text: Sequence[int]) -> int:
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(self.ids, text)))

    def resize(self, step: Step, rows: int, filled: int, capacity: int) -> None:
        def sized(type: TensorType) -> TensorType:
            return type.with_shape((*[rows] * self.is_batched, *type.shape[:-2], capacity, type.shape[-1]))

        fields = {name: sized(cast(TensorType, field)) for name, field in step.cache.fields.items()}
        self.compiled._resize_state(0, cs.RecordType(fields), np.s_[..., :filled, :] if filled else None)
        self.capacity = capacity


class Runner:
    """The last of `types` is that of the text. An encoder-decoder's source comes before it."""

    def __init__(
        self,
        diagram: Diagram,
        params: Weights,
        types: Sequence[TensorType],
        device: str | None,
        cache_dtype: DType | None = None,
    ) -> None:
        self._diagram, self._params, self._types, self._device = diagram, params, types, device
        self._dim = cast(Dim, types[-1].shape[-1])
        self._cache_dtype = cache_dtype
        self._idle: list[_Cache] = []
        self._lock = threading.Lock()
        self._step: Step | None = None
        self.why_uncached: str | None = None
        self._tables: Tables | None = None
        with paused_collector():
            self._derive(opened(check(diagram.graph, types, params)))

    def _derive(self, program: Program) -> None:
        with suppress(CheckError):
            self._step = derive_step(program, self._dim, self._cache_dtype)
            return
        self._tables = Tables(program, self._dim)
        try:
            self._step = derive_step(self._tables.program, self._dim, self._cache_dtype)
        except CheckError as error:
            self.why_uncached = str(error)

    @contextmanager
    def writing(self, prompts: Texts, count: int, sources: Texts = ()) -> Iterator[Callable[[Texts], Logits]]:
        """A function to call on the prompts, and then up to `count` times as they grow by a token at most."""
        others = [[_array(self._types[0], source)] for source in sources] or [[]] * len(prompts)
        step = self._step
        if step is None:
            yield lambda texts: self._recomputed(texts, others)
            return
        cache = self._take(step, prompts)
        held = []
        if sources:
            held.append(_joined(self._prepare, others) if cache.is_batched else self._prepare(*others[0]))
        longest = max(map(len, prompts))
        limit, roomy = self._rounded(longest + count), self._rounded(longest + _FIRST_ROOM)
        filled, is_first = min(cache.shared_with(prompts[0]), longest - 1), True
        is_kept = not sources and not cache.is_batched
        if not filled:
            cache.capacity = 0

        def run(chunks: Texts, starts: Sequence[int], lasts: Sequence[int]) -> NDArray[np.float32]:
            nonlocal filled
            end = max(starts) + len(chunks[0])
            window = self._rounded(end)
            # Until the call has ended well, the cache holds nothing that another text may use.
            ids, cache.ids = cache.ids, []
            if window > cache.capacity:
                cache.resize(step, len(chunks), filled, min(limit, max(2 * window, roomy)))
            rows = np.stack([_array(self._types[-1], chunk) for chunk in chunks])
            args = rows, np.array(starts), np.array(lasts)[:, None]
            given = args if cache.is_batched else [arg[0, ...] for arg in args]
            logits, is_exact = map(np.asarray, cache.compiled(*given, np.arange(window), *held))
            filled = end
            if not is_exact.all():
                self._give_up("a mask lets a position see a later one")
            elif is_kept and not np.isnan(logits.max()):
                ids[starts[0] :] = chunks[0]
                cache.ids = ids
            return logits.reshape(len(chunks), -1)

        def following(texts: Texts) -> Logits:
            nonlocal is_first
            if self._step and self._tables and not all(self._tables.fit(len(text)) for text in texts):
                self._give_up("a value at a position depends on the length of the text")
            if self._step is None:
                return self._recomputed(texts, others)
            starts = [len(text) - 1 for text in texts]
            try:
                if is_first:
                    logits, is_first = _prefilled(run, texts, filled), False
                else:
                    logits = run([text[-1:] for text in texts], starts, [0] * len(texts))
            except IndexError as error:
                # The step also looks at positions past the text. If the text is at fault, this raises too.
                logits = self._recomputed(texts, others)
                self._give_up(f"a lookup fails just past the end of the text: {error}")
                return logits
            return self._recomputed(texts, others) if self.why_uncached else logits

        try:
            yield following
        finally:
            self._idle.append(cache)

    def _give_up(self, cause: str) -> None:
        self._step, self.why_uncached = None, cause

    def _take(self, step: Step, prompts: Texts) -> _Cache:
        is_batched = len(prompts) > 1
        with self._lock:
            if fitting := [cache for cache in self._idle if cache.is_batched == is_batched]:
                self._idle.remove(best := max(fitting, key=lambda cache: cache.shared_with(prompts[0])))
                return best
        diagram = self._batched if is_batched else step.diagram
        return _Cache(diagram.compile(params=self._params, state={0: 0}, device=self._device), is_batched)

    @cached_property
    def _batched(self) -> Diagram:
        """The step for several texts. What follows from their sources is ragged, so it needs no mask."""
        assert self._step is not None
        cache, ids, start, last, keys, *held = self._step.diagram.check(params=self._params).inputs
        rows, lengths = Dim("rows", min=1), cs.RaggedDim("source", min=1)

        def stacked(type: Type) -> Type:
            return cast(TensorType, type).with_shape((rows, *cast(TensorType, type).shape))

        sizes = Bindings(dict.fromkeys(symbols_of(held), lengths))
        types = [map_parts(stacked, type) for type in (cache, ids, start, last, *map(sizes.apply, held))]
        types.insert(4, keys)
        return cs.vmap(self._step.diagram, in_axes=(0, 0, 0, 0, None, 0)[: len(types)]).typed(*types)

    @cached_property
    def takes_batches(self) -> bool:
        """Sources of different lengths need native code, and a step that can be ragged."""
        if self._step is None or self._step.prepare is None:
            return True
        with suppress(CheckError):
            return self._device in (None, "cpu") and bool(self._batched.check(params=self._params))
        return False

    @cached_property
    def _prepare(self) -> Compiled:
        assert self._step is not None and self._step.prepare is not None
        return self._step.prepare.compile(params=self._params, device=self._device)

    @cached_property
    def _whole(self) -> Compiled:
        last = self._diagram >> body_of(lambda logits: logits[..., -1, :].reshape(-1))
        return last.compile(*self._types, params=self._params, device=self._device)

    def _recomputed(self, texts: Texts, others: Others) -> Logits:
        rows = zip(others, texts, strict=True)
        return [np.asarray(self._whole(*own, _array(self._types[-1], text))) for own, text in rows]

    def _rounded(self, count: int) -> int:
        window = _WINDOW if self._device in (None, "cpu") else _DEVICE_WINDOW
        rounded = -(-count // window) * window
        return min(rounded, self._dim.max or rounded)


def _prefilled(
    run: Callable[[Texts, Sequence[int], Sequence[int]], NDArray[np.float32]], texts: Texts, first: int
) -> Logits:
    """A short text is padded at its end, where its own tokens never look, and later ones overwrite."""
    longest, size = max(map(len, texts)), max(_PREFILL // len(texts), 1)
    found: dict[int, NDArray[np.float32]] = {}
    padded = [[*text, *[text[-1]] * (longest - len(text))] for text in texts]
    for start in range(first, longest, size):
        lasts = [len(text) - 1 - start for text in texts]
        chunks = [text[start : start + size] for text in padded]
        logits = run(chunks, [start] * len(texts), [last if 0 <= last < size else 0 for last in lasts])
        found |= {row: logits[row] for row, last in enumerate(lasts) if 0 <= last < size}
    return [found[row] for row in range(len(texts))]


def _joined(prepare: Compiled, others: Others) -> dict[str, object]:
    """What follows from each text's sources, as one batch."""
    rows, (record,) = [prepare(*own) for own in others], prepare.signature.outputs
    joined: dict[str, object] = {}
    for name, type in cast(cs.RecordType, record).fields.items():
        parts, shape = [row[name] for row in rows], cast(TensorType, type).shape
        axes = tuple(axis for axis, size in enumerate(shape) if not isinstance(size, int))
        joined[name] = cs.Ragged.from_rows(parts, axes=axes) if axes else np.stack(parts)
    return joined


def _array(type: TensorType, ids: Sequence[int]) -> NDArray[np.generic]:
    return np.array(ids, type.dtype.numpy, ndmin=len(type.shape))
