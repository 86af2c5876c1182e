import numpy as np
import pytest

import cospan as cs
from cospan import Id, f32, f64, i64, nn, optim

rng = np.random.default_rng(0)
ONES = np.ones((3, 400))


def network():
    block = (nn.Linear(4, 4, dtype=f64) >> nn.BatchNorm1d(4, name="bn", dtype=f64)).named("block")
    return block >> nn.relu >> nn.Dropout(0.25) >> nn.Linear(4, 2, dtype=f64)


def test_a_model_evaluates_until_it_is_told_to_train():
    net, x = nn.BatchNorm1d(4, name="bn", dtype=f64), rng.normal(3, 2, (6, 4))
    params = net.init()
    np.testing.assert_allclose((net >> nn.Dropout(0.5))(x, params=params), x / np.sqrt(1 + 1e-5))
    y, statistics = net.training()(x, 0, params, params={"bn.weight": np.ones(4), "bn.bias": np.zeros(4)})
    np.testing.assert_allclose(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    np.testing.assert_allclose(statistics["bn.running_mean"], 0.1 * x.mean(0))
    np.testing.assert_allclose(statistics["bn.running_var"], 0.9 + 0.1 * x.var(0, ddof=1))
    assert statistics["bn.num_batches_tracked"] == 1
    assert not params["bn.running_mean"].any()


def test_both_diagrams_check_compile_draw_and_save(tmp_path):
    net, x = network(), rng.normal(size=(6, 4))
    params = net.init()
    wanted, statistics = net.training()(x, 5, params, params=params)
    assert net.typed(f64["b", 4]).training().check().outputs[1].fields.keys() == statistics.keys()
    assert "Dropout" in net.training().draw(None, x, i64[()], statistics, depth=3)._repr_svg_()
    for diagram in cs.from_text(net.to_text()).training(), cs.from_text(net.training().to_text()):
        np.testing.assert_array_equal(diagram(x, 5, params, params=params)[0], wanted)
    fast = net.typed(f64["b", 4]).training().compile(f64["b", 4], i64[()], statistics, params=params)
    np.testing.assert_allclose(fast(x, 5, statistics)[0], wanted)
    np.testing.assert_array_equal(cs.optimize(net, x).training()(x, 5, params, params=params)[0], wanted)
    np.testing.assert_array_equal(net.open_params().training()(params, x, 5, params)[0], wanted)
    assert not np.array_equal(net.training()(x, 6, params, params=params)[0], wanted)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(p=0.5),
        nn.BatchNorm1d(4, dtype=f64),
        cs.trace(lambda x: cs.attention(x, x, x, dropout=0.5)),
    ],
)
def test_optimising_keeps_each_use_of_what_trains(layer):
    twice, x = cs.trace(lambda x: layer(x) - layer(x), f64[6, 4]), rng.normal(size=(6, 4))
    params = twice.init()
    got, wanted = (each.training()(x, 1, params, params=params) for each in (cs.optimize(twice), twice))
    np.testing.assert_equal(got, wanted)


def test_optimising_looks_inside_what_trains():
    norm, drop, x = nn.BatchNorm1d(4, dtype=f64), nn.Dropout(0.5), rng.normal(size=(6, 4))

    @cs.trace(f64["b", 4])
    def net(x):
        loops = [in_scan(drop)(x) for _ in range(2)]
        return norm(x * 1) * drop(np.ones(4)) + loops[0] - loops[1] + cs.attention(x, x, x, dropout=0.5)

    (better, report), params = cs.optimize(net, report=True), net.init()
    assert report.before.flops - report.after.flops == 8 * cs.Dim("b")
    np.testing.assert_equal(better(x=x, params=params), net(x, params=params))
    np.testing.assert_equal(*(each.training()(x, 1, params, params=params) for each in (better, net)))
    slope = cs.grad(cs.trace(lambda x: drop(x * 1).sum(), f64[6, 4]))
    assert set(cs.optimize(slope, x).training()(x, 1, {})[0].flat) == {0, 2}


def in_scan(layer):
    return lambda x: cs.scan(lambda carry, row: (carry, layer(row)), None, x)[1]


@pytest.mark.parametrize(
    "wrap",
    [
        cs.vmap,
        in_scan,
        lambda drop: lambda x: np.stack([drop(row) for row in x]),
        lambda drop: lambda x: cs.cond(x.sum() > 0, lambda: drop(x), lambda: x),
        lambda drop: lambda x: cs.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, drop(c[1])), (0, x))[1],
        lambda drop: cs.grad(lambda x: drop(x).sum()),
    ],
)
def test_dropout_draws_anew_wherever_it_is(wrap):
    diagram = cs.trace(wrap(nn.Dropout(0.5)))
    y, _ = diagram.training()(ONES, 1, {})
    assert set(y.ravel()) == {0, 2}
    assert 0.4 < (y[0] == y[1]).mean() < 0.6
    np.testing.assert_array_equal(diagram(ONES), ONES)


def test_a_ragged_row_is_thinned_as_it_is_alone():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
    params, rows = layer.init(), [rng.normal(size=(length, 4)).astype("f4") for length in (3, 2)]
    ragged, _ = layer.training()(cs.Ragged.from_rows(rows), 1, {}, params=params)
    alone, _ = layer.training()(rows[0][None], 1, {}, params=params)
    np.testing.assert_allclose(ragged[0], alone[0], atol=1e-5)


def test_each_use_of_a_batch_norm_updates_it():
    norm, x = nn.BatchNorm1d(2, name="bn"), rng.normal(size=(3, 5, 2)).astype("f4")
    wanted = params = norm.init()
    for batch in x:
        _, wanted = norm.training()(batch, 0, wanted, params=params)
    for function in in_scan(norm), lambda x: np.stack([norm(batch) for batch in x]):
        _, got = cs.trace(function).training()(x, 0, params, params=params)
        for path in wanted:
            np.testing.assert_allclose(got[path], wanted[path], rtol=1e-6)


def test_what_cannot_train_is_refused():
    norm = nn.BatchNorm1d(2, name="bn")
    params = norm.init()
    with pytest.raises(cs.CheckError, match="inside vmap"):
        cs.vmap(norm).training().check(f32[2, 3, 2], i64[()], params)
    with pytest.raises(cs.CheckError, match="needs 4 axes"):
        nn.BatchNorm2d(2).check(f32[2, 2, 2])
    with pytest.raises(cs.CheckError, match="more than one value"):
        norm.training().check(f32[1, 2], i64[()], params)
    with pytest.raises(cs.CheckError, match=r"bn\.running_mean', which is missing"):
        norm.training().check(f32[3, 2], i64[()], {})


def test_fit_resumes_exactly_and_leaves_frozen_statistics(tmp_path):
    loss, data = network() @ Id() >> nn.mse_loss, (rng.normal(size=(12, 4)), rng.normal(size=(12, 2)))
    options = {"batch_size": 6, "progress": False}
    whole = optim.fit(loss, data, optim.SGD(0.1), steps=4, **options)
    for steps in 2, 4:
        run = optim.fit(loss, data, optim.SGD(0.1), steps=steps, checkpoint=tmp_path / "run", **options)
    np.testing.assert_array_equal(run.losses, whole.losses)
    assert run.params["block.bn.num_batches_tracked"] == 4
    params = loss.init()
    step = optim.training_step(loss, optim.SGD(0.1), frozen="block")
    new, _, _ = step(params, optim.SGD(0.1).init(params), *data)
    assert all(np.array_equal(new[path], params[path]) == path.startswith("block") for path in params)


def test_the_count_of_batches_may_be_left_out():
    loss, data = network() @ Id() >> nn.mse_loss, (rng.normal(size=(6, 4)), rng.normal(size=(6, 2)))
    whole, optimizer = loss.init(), optim.SGD(0.1)
    fewer = {path: x for path, x in whole.items() if "num_batches" not in path}
    assert loss(*data, params=fewer) == loss.open_params()(fewer, *data) == loss(*data, params=whole)
    wanted, got = (
        optim.training_step(loss, optimizer)(p, optimizer.init(p), *data)[0] for p in (whole, fewer)
    )
    assert got.keys() == fewer.keys()
    assert all(np.array_equal(got[path], wanted[path]) for path in got)
    with pytest.raises(cs.CheckError, match="num_batches_tracked"):
        nn.BatchNorm1d(4, momentum=None, name="block.bn")(data[0], params=fewer)


def test_each_step_has_its_own_masks():
    loss = nn.Linear(400, 400, dtype=f64) >> nn.Dropout(0.5) >> cs.sum
    params, step = loss.init(), optim.training_step(loss, optim.SGD(0.0))
    assert len({float(step(params, {"step": np.int64(k)}, ONES)[2]) for k in (0, 1, 1)}) == 2


def test_dask_takes_the_steps_of_one_machine():
    da = pytest.importorskip("dask.array")
    from cospan.interop import dask

    loss, data = network() @ Id() >> nn.mse_loss, (rng.normal(size=(7, 4)), rng.normal(size=(7, 2)))
    params, optimizer = loss.init(), optim.SGD(0.1)
    wanted = optim.training_step(loss, optimizer, seed=3)(params, optimizer.init(params), *data)
    blocks = (da.from_array(x, chunks=(3, -1)) for x in data)
    got = dask.training_step(loss, optimizer, seed=3)(params, optimizer.init(params), *blocks)
    for path in params:
        np.testing.assert_allclose(got[0][path], wanted[0][path], atol=1e-12)


def test_a_batch_norm_is_right_where_the_variance_overflows():
    net, scales = nn.BatchNorm1d(3, name="bn"), np.array([1e30, 1e16, 1])
    x, d = np.random.default_rng(0).normal(size=(2, 5, 3))
    params, x = net.init(), x * scales
    forward = cs.trace(lambda x: net.training()(x, 0, params, params=params)[0])
    centred = x - x.mean(0)
    y, spread = centred / np.sqrt(x.var(0) + 1e-5), np.sqrt(x.var(0) + 1e-5)
    got, slope = cs.vjp(forward).compile()(np.float32(x), np.float32(d))
    np.testing.assert_allclose(got, y, atol=1e-5)
    np.testing.assert_allclose(slope * spread, d - d.mean(0) - y * (d * y).mean(0), atol=1e-5)
    variance = net.training()(np.float32(x), 0, params, params=params)[1]["bn.running_var"]
    np.testing.assert_allclose(variance, [np.inf, *(0.9 + 0.1 * x.var(0, ddof=1))[1:]], rtol=1e-5)
