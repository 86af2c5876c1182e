"""Rows split over Dask give what one process gives, or are refused."""

import inspect
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cospan as cs
from cospan import nn, optim
from cospan.interop import dask as on_dask
from cospan.interop.dask import kernels

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(23, 4, 6))
LABELS = RANDOM.integers(0, 3, (23, 4))
MODEL = nn.Linear(6, 8, dtype=cs.f64) >> cs.tanh >> nn.Linear(8, 3, dtype=cs.f64)
PARAMS = MODEL.init(0)
LOSS = MODEL @ cs.Id() >> nn.cross_entropy


def split(array):
    """Blocks of unequal sizes, one of them empty."""
    return da.from_array(array, ((1, 9, 0, 5, 2, 3, 3), *array.shape[1:]))


def assert_close(got, expected):
    if isinstance(expected, tuple | dict):
        keys = expected if isinstance(expected, dict) else range(len(expected))
        assert len(got) == len(expected)
        for key in keys:
            assert_close(got[key], expected[key])
    else:
        np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-10, atol=1e-12, strict=True)


@pytest.fixture
def here():
    with dask.config.set(scheduler="synchronous"):
        yield


def recurrent(x):
    return cs.scan(lambda h, step: (np.tanh(h + step), h), x[:, 0] * 0, np.swapaxes(x, 0, 1))[0]


INDEPENDENT = {
    "rows merged and split again": lambda x: np.tanh(x.reshape(-1, 6)).cumsum(1).reshape(-1, 4, 6),
    "rows merged behind another axis": lambda x: x.transpose(1, 0, 2).reshape(-1, 6).max(1).reshape(4, -1).T,
    "attention within a row": lambda x: cs.attention(x, x, x, causal=True),
    "a loop over another axis": recurrent,
    "sorting, and two results": lambda x: (np.sort(x, axis=-1), {"best": x.argmax(axis=1)}),
    "a constant for each row": lambda x: np.ones_like(x[:, 0]),
}


@pytest.mark.parametrize("function", INDEPENDENT.values(), ids=INDEPENDENT)
def test_mapping_equals_one_call(function, here):
    diagram = cs.trace(function, cs.f64["b", 4, 6])
    assert_close(on_dask.map_rows(diagram, split(X)), diagram(X))


def test_arguments_are_aligned_or_shared(here):
    diagram = cs.trace(lambda x, y, table, scale: (x.sum(-1) + np.take(table, y)) * scale)
    table = np.arange(3.0)
    lazy = on_dask.map_rows(diagram, da.from_array(X, (5, 3, 2)), split(LABELS), table, 0.5)
    assert isinstance(lazy, da.Array)
    assert_close(lazy, diagram(X, LABELS, table, 0.5))


def test_a_compiled_diagram_is_mapped_with_the_parameters_that_it_has(here):
    params = MODEL.init(1)
    fast = MODEL.compile(cs.f64["b", 4, 6], params=params)
    assert_close(on_dask.map_rows(fast, split(X)), fast(X))
    with pytest.raises(cs.CheckError, match="leave out params="):
        on_dask.map_rows(fast, split(X), params=PARAMS)
    with pytest.raises(cs.CheckError, match="not independent"):
        on_dask.map_rows(cs.cumsum(axis=0).compile(cs.f64["b", 4, 6]), split(X))
    next(iter(params.values()))[0] += 1
    with pytest.raises(cs.CheckError, match="written to after compiling"):
        on_dask.map_rows(fast, split(X))


MIXING = [
    (lambda x: x - x.mean(axis=0), "sum combines the rows"),
    (lambda x: x / x.max(), "max combines the rows"),
    (lambda x: x.cumsum(axis=0), "works along the batch axis"),
    (lambda x: x[::-1], "where in the batch a row lies"),
    (lambda x: np.sort(x, axis=0), "works along the batch axis"),
    (lambda x: x - x[0], "works along the batch axis"),
    (lambda x: x / x.shape[0], "the number of rows"),
    (lambda x: x[:, 0, 0] + cs.arange(x.shape[0]), "where in the batch a row lies"),
    (lambda x: (x[:, 0] @ x[:, 0].T).sum(1), "pairs one row with another"),
    (lambda x: x.reshape(4, -1, 6).transpose(1, 0, 2), "mixes the entries of different rows"),
    (lambda x: (x[..., 0].reshape(-1) + x[..., 0].T.reshape(-1)).reshape(-1, 4), "pairs one row"),
    (lambda x: cs.scan(lambda h, row: (h + row, h), cs.zeros((4, 6)), x)[1], "runs along the batch axis"),
    (lambda x: cs.cond(x.sum() > 0, np.sin, np.cos, x), "sum combines the rows"),
]


@pytest.mark.parametrize(("function", "cause"), MIXING)
def test_mixing_rows_is_refused_with_the_line(function, cause):
    with pytest.raises(cs.CheckError, match=f"(?s)not independent.*{cause}.*test_dask.py:"):
        on_dask.map_rows(function, split(X))


def test_bad_arguments_are_refused():
    cases = {
        "no argument is a Dask array": (cs.tanh, X),
        "compute_chunk_sizes": (cs.tanh, split(X)[split(X)[:, 0, 0] > 0]),
        "takes 2 arguments": (cs.add, split(X)),
        "rows is 23": (cs.add, split(X), split(X)[1:]),
        "rows as its first axis": (cs.transpose, split(X)),
        "pass the diagram": (cs.Copy().compile(cs.f64["n"], state={0: 0}), split(X)),
    }
    for cause, call in cases.items():
        with pytest.raises(cs.CheckError, match=cause):
            on_dask.map_rows(*call)


TABLE = cs.Load("table", cs.f64[3, 6])
MIXER = cs.Load("mixer", cs.f64[6, 6])


def tied_and_decayed(x, y):
    table = TABLE()
    return nn.cross_entropy((x + np.take(table, y, axis=0)) @ table.T, y) + 0.1 * (table * table).sum()


def only_embedded(x, y):
    table = TABLE()
    return (table * table).sum() + (x * np.take(table, y, axis=0)).mean() + np.sin(table).sum()


def recurrent_loss(x, y):
    mixer = MIXER()

    def step(carry, entry):
        return {"h": np.tanh(carry["h"] @ mixer + entry), "count": carry["count"] + 1.0}, entry

    last, _ = cs.scan(step, {"h": x[:, 0], "count": 0.0}, np.swapaxes(x, 0, 1))
    return (last["h"] ** 2).mean() / last["count"]


LOSSES = {
    "a mean": LOSS,
    "a sum": MODEL @ cs.Id() >> nn.cross_entropy(reduction="sum"),
    "a mean over unmasked tokens": MODEL @ cs.Id() >> nn.cross_entropy(ignore_index=1),
    "a root of a mean, and a count": lambda x, y: (np.sqrt((MODEL(x) ** 2).mean()), (y == 1).sum()),
    "a stopped gradient": lambda x, y: (cs.stop_gradient(MODEL(x)) * MODEL(x)).mean(),
    "tied weights with decay": tied_and_decayed,
    "an embedding with decay": only_embedded,
    "a recurrent network": recurrent_loss,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_step_equals_that_of_one_process(loss, here):
    loss = cs.trace(loss, cs.f64["b", 4, 6], cs.i64["b", 4])
    optimizer, params = optim.SGD(0.1, momentum=0.9, clip_norm=1.0), loss.init(0)
    state = optimizer.init(params)
    expected = optim.training_step(loss, optimizer)(params, state, X, LABELS)
    assert_close(on_dask.training_step(loss, optimizer)(params, state, split(X), split(LABELS)), expected)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda x: ((MODEL(x) - MODEL(x).mean(axis=0)) ** 2).mean(), "back to each row"),
        (lambda x: MODEL(x).max(), "which only a sum may"),
        (lambda x: cs.dropout(MODEL(x), 0, rate=0.5).mean(), "as random draws do"),
    ],
)
def test_a_loss_that_mixes_rows_is_refused(loss, cause):
    optimizer = optim.SGD(0.1)
    with pytest.raises(cs.CheckError, match=cause):
        on_dask.training_step(loss, optimizer)(PARAMS, optimizer.init(PARAMS), split(X))


def test_each_epoch_has_every_row_once_in_a_new_order(here):
    rows = da.from_array(2.0 ** np.arange(12), 2)
    loss = cs.trace(lambda x, y: x.sum() + abs(x - y).sum() + 0 * TABLE().sum())
    run = on_dask.fit(loss, (rows, rows.rechunk(5)), optim.SGD(0.1), epochs=2, batch_size=3, progress=False)
    first, second = run.losses.reshape(2, 4).astype(int)
    assert np.bitwise_or.reduce(first) == first.sum() == second.sum() == 2**12 - 1
    assert first.tolist() != second.tolist()


def test_fit_has_the_options_of_one_process():
    here, there = (inspect.signature(fit).parameters.keys() for fit in (optim.fit, on_dask.fit))
    assert here - there == {"types"}  # Those of Dask arrays are known.


def test_fit_with_trainable_steps_and_seeds_equals_that_of_one_process(here, tmp_path):
    loss = cs.trace(lambda x, y, seed: LOSS(x, y) * (2 + cs.uniform(seed, shape=(), dtype=cs.f64)))
    last = max(PARAMS)
    options = {"params": PARAMS, "steps": 3, "trainable": last, "pass_seed": True, "progress": False}
    expected = optim.fit(loss, (X, LABELS), optim.AdamW(0.1), **options)
    run = on_dask.fit(loss, (split(X), split(LABELS)), optim.AdamW(0.1), checkpoint=tmp_path / "c", **options)
    assert_close((run.params, run.losses), (expected.params, expected.losses))
    assert [path for path in PARAMS if not np.array_equal(run.params[path], PARAMS[path])] == [last]
    assert list(optim.Run.load(tmp_path / "c").params) == [last]


def test_a_run_goes_on_from_its_checkpoint(here, tmp_path):
    def fit(read=np.asarray, **options):
        data = split(X).map_blocks(read, meta=X), split(LABELS)
        return on_dask.fit(LOSS, data, optim.AdamW(0.05), batch_size=8, progress=False, **options)

    def failing(block):
        reads.append(len(block))
        if reads.count(1) == 4:  # In the second epoch: two reads tell the data and the loss.
            raise OSError("the disk is gone")
        return block

    reads, path, whole = [], tmp_path / "run.safetensors", fit(epochs=2)
    with pytest.raises(OSError, match="disk"):
        fit(failing, epochs=2, checkpoint=path, checkpoint_every=1)
    assert 3 <= optim.Run.load(path).steps < 6
    resumed = fit(epochs=2, checkpoint=path)
    np.testing.assert_equal((resumed.params, resumed.losses), (whole.params, whole.losses))
    with pytest.raises(cs.CheckError, match="another run: its seed"):
        fit(epochs=3, checkpoint=path, seed=1)
    with pytest.raises(cs.CheckError, match="trained on other data"):
        fit(lambda block: block + (len(block) == 1), epochs=3, checkpoint=path)
    with pytest.raises(cs.CheckError, match="past the 3 of this run"):
        fit(epochs=1, checkpoint=path)


def test_an_infinite_slope_does_not_replace_a_good_checkpoint(here, tmp_path):
    loss, path = cs.trace(lambda x: np.sqrt((x * cs.Load("w", cs.f64[()])()).sum())), tmp_path / "run"
    with pytest.raises(cs.CospanError, match="'w' is no longer finite after step 1"):
        on_dask.fit(loss, da.ones(4, chunks=2), optim.SGD(1), params={"w": 0.0}, checkpoint=path)
    assert optim.Run.load(path).params["w"] == 0


def test_training_can_be_the_first_that_a_process_asks_of_dask():
    code = """
import dask.array as da, cospan as cs
from cospan.interop import dask
x = da.arange(6.0, chunks=3)
dask.fit(lambda x: x.sum() * cs.Load("w", cs.f64[()])(), x, cs.optim.SGD(1), progress=False)
print(x.sum().compute())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "15.0"


MEMORY_LIMIT = 400 * 2**20


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as workers,
        distributed.Client(workers) as client,
    ):
        yield client


def one_process(optimizer, batches):
    step, params, state, losses = optim.training_step(LOSS, optimizer), PARAMS, optimizer.init(PARAMS), []
    for batch in batches:
        params, state, loss = step(params, state, *batch)
        losses.append(loss)
    return params, np.array(losses)


def test_workers_compile_once_and_get_the_parameters_once_an_update(cluster):
    class Arrivals(distributed.WorkerPlugin):
        def setup(self, worker):
            self.keys = worker.arrivals = []

        def transition(self, key, start, finish, **details):
            if finish == "memory":
                self.keys.append(str(key))

    def slowly(block):
        time.sleep(0.02)  # So that both workers get blocks.
        return block

    cluster.register_plugin(Arrivals(), name="arrivals")
    compilations = lambda: kernels._compiled.cache_info().misses  # noqa: E731
    before = cluster.run(compilations)
    optimizer, data = optim.AdamW(0.05), (split(X).map_blocks(slowly, meta=X), split(LABELS))
    run = on_dask.fit(LOSS, data, optimizer, epochs=3, batch_size=15, shuffle=False, progress=False)
    batches = [(X[start : start + 15], LABELS[start : start + 15]) for start in (0, 15)] * 3
    assert_close((run.params, run.losses), one_process(optimizer, batches))
    assert [count - before[worker] for worker, count in cluster.run(compilations).items()] == [1, 1]
    for keys in cluster.run(lambda dask_worker: dask_worker.arrivals).values():
        parcels = [key for key in keys if key.startswith("params-")]
        assert 0 < len(parcels) == len(set(parcels)) <= run.steps
    cluster.unregister_worker_plugin("arrivals")


def test_an_array_larger_than_the_workers_memory(cluster):
    shape = (220_000, 1024)
    x = da.arange(shape[0], chunks=5_000, dtype="f4")[:, None] % 7 + np.ones(shape[1], "f4")
    assert x.nbytes > 2 * MEMORY_LIMIT
    workers = cluster.run(os.getpid)
    lengths = on_dask.map_rows(lambda x: np.sqrt((x * x).sum(axis=1)), x)
    np.testing.assert_array_equal(lengths.compute(), 32 * (np.arange(shape[0]) % 7 + 1))
    assert cluster.run(os.getpid) == workers


def dying_once(array, mark):
    """The array, except that the first worker to read its fifth block ends there and then."""

    def read(block, block_id=None):
        if block_id[0] == 4 and not Path(mark).exists():
            Path(mark).touch()
            os._exit(1)
        return block

    return split(array).map_blocks(read, meta=array)


@pytest.mark.slow
def test_a_killed_worker_changes_no_result(cluster, tmp_path):
    mapped = on_dask.map_rows(MODEL, dying_once(X, str(tmp_path / "mapping")), params=PARAMS)
    assert_close(mapped.compute(), MODEL(X, params=PARAMS))
    optimizer, data = optim.SGD(0.1), (dying_once(X, str(tmp_path / "training")), split(LABELS))
    run = on_dask.fit(LOSS, data, optimizer, epochs=2, progress=False)
    assert_close((run.params, run.losses), one_process(optimizer, [(X, LABELS)] * 2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mapping", "training"]
