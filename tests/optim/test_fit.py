"""The training loop: its sources of batches, its progress, and resuming from its checkpoints."""

import json
import signal

import numpy as np
import pytest
from safetensors.numpy import save_file

import cospan as cs
from cospan import f32, nn, optim
from cospan.optim import fitting, runs

rng = np.random.default_rng(0)
X = rng.random((50, 3), np.float32)
Y = X @ np.array([[1], [-2], [0.5]], np.float32) + 3
LOSS = nn.Linear(3, 1, name="fc") @ cs.Id() >> nn.mse_loss
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in range(0, 50, 16)]
ADAM = optim.AdamW(optim.cosine_decay(0.1, 30, warmup=3), clip_norm=1)


def fit(data, loss=LOSS, optimizer=ADAM, **options):
    return optim.fit(loss, data, optimizer, **{"progress": False} | options)


def assert_same(run, other):
    np.testing.assert_equal([run.params, run.state, run.losses], [other.params, other.state, other.losses])


def test_it_finds_the_line_and_shows_its_progress(capsys, tmp_path):
    run = fit((X, Y), optimizer=optim.SGD(0.2, 0.9), epochs=100, batch_size=16, progress=True)
    np.testing.assert_allclose(
        [*run.params["fc.weight"][0], *run.params["fc.bias"]], [1, -2, 0.5, 3], atol=1e-3
    )
    assert run.steps == run.state["step"] == 400
    assert "step 400/400  loss" in capsys.readouterr().err
    run.plot(tmp_path / "loss.svg")
    assert (tmp_path / "loss.svg").read_text() == run._repr_svg_()


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "%"), (False, "step 2/3  loss")])
def test_progress_shows_while_it_runs(monkeypatch, capsys, is_terminal, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    for name in ("_SECONDS_LIVE", "_SECONDS_LOGGED"):
        monkeypatch.setattr(f"cospan.support.progress.{name}", 0)
    fit(BATCHES, steps=3, progress=True)
    *during, last = capsys.readouterr().err.splitlines()
    assert shown in "".join(during) and "step 3/3  loss" in last


def test_each_epoch_sees_each_example_once_in_a_new_order():
    loss = cs.trace(lambda x: (2.0**x).sum() + 0 * cs.Load("w", f32[()])())
    seen = fit(np.arange(10), loss, epochs=2, batch_size=4).losses.reshape(2, 3)
    assert seen.sum(1).tolist() == [1023, 1023] and seen[0].tolist() != seen[1].tolist()


def test_a_list_an_iterator_and_a_function_give_one_run():
    params = LOSS.init(0)
    run = fit(BATCHES, epochs=2, params=params)
    assert_same(run, fit(iter(BATCHES * 2)))
    assert_same(run, fit(BATCHES, steps=8))
    assert_same(run, fit(lambda step: BATCHES[step % 4], steps=8))
    np.testing.assert_equal(params, LOSS.init(0))


def test_too_few_batches_give_a_warning_and_the_run_so_far():
    with pytest.warns(UserWarning, match="ran out after 4 of 9 steps"):
        assert fit(iter(BATCHES), steps=9).steps == 4


def test_declared_types_let_other_axes_vary():
    batches = [(X[:size].reshape(2, -1, 3), Y[:size].reshape(2, -1, 1)) for size in (4, 10, 6)]
    declared = fit(batches, types=(f32["b", "t", 3], f32["b", "t", 1]))
    np.testing.assert_allclose(declared.losses, fit(batches).losses, rtol=1e-5)


def test_examples_in_a_dict_and_batches_in_a_tuple():
    by_name = cs.trace(lambda batch: LOSS(batch["x"], batch["more"]["y"]))
    assert_same(fit({"x": X, "more": {"y": Y}}, by_name), fit((X, Y)))
    assert_same(fit(tuple(BATCHES)), fit(BATCHES))


def interrupted(batches, after, error):
    yield from batches[:after]
    raise error


@pytest.fixture
def foreground():
    """A shell starts a background job with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize(("presses", "kept"), [(1, 7), (2, 4)])
def test_ctrl_c_inside_a_step_leaves_a_checkpoint_of_whole_steps(tmp_path, monkeypatch, presses, kept):
    options = {"steps": 10, "checkpoint": tmp_path / "run", "checkpoint_every": 4}
    step, count, handler = fitting._Trainer.__call__, iter(range(1, 99)), signal.getsignal(signal.SIGINT)

    def pressing(trainer, batch):
        loss = step(trainer, batch)
        for _ in range(presses * (next(count) == 7)):
            signal.raise_signal(signal.SIGINT)
        return loss

    monkeypatch.setattr(fitting._Trainer, "__call__", pressing)
    with pytest.raises(KeyboardInterrupt):
        fit((X, Y), **options)
    assert optim.Run.load(options["checkpoint"]).steps == kept
    assert signal.getsignal(signal.SIGINT) is handler
    assert_same(fit((X, Y), **options), fit((X, Y), steps=10))


def test_an_infinite_slope_does_not_replace_a_good_checkpoint(tmp_path):
    loss = cs.trace(lambda x: np.sqrt(x * cs.Load("w", f32[()])()).sum())
    batches, params = [X, X, 0 * X], {"w": np.float32(100)}
    with pytest.raises(cs.CospanError, match="'w' is no longer finite after step 3"):
        fit(batches, loss, params=params, checkpoint=tmp_path / "run", checkpoint_every=1)
    assert optim.Run.load(tmp_path / "run").steps == 2


@pytest.mark.parametrize(("error", "kept"), [(KeyboardInterrupt, 11), (MemoryError, 8)])
def test_an_interrupted_run_goes_on_exactly(tmp_path, error, kept):
    options = {"checkpoint": tmp_path / "run.safetensors", "checkpoint_every": 4}
    with pytest.raises(error):
        fit(interrupted(BATCHES * 5, 11, error), **options)
    assert optim.Run.load(options["checkpoint"]).steps == kept
    with pytest.raises(cs.CheckError, match=f"at step {kept}, but the data end after 4 batches"):
        fit(iter(BATCHES), **options)
    assert_same(fit(iter(BATCHES * 5), **options), fit(BATCHES * 5))
    assert [path.name for path in tmp_path.iterdir()] == ["run.safetensors"]


@pytest.mark.parametrize("dtype", [f32, cs.bf16])
def test_shuffling_and_dropout_go_on_exactly(tmp_path, dtype):
    loss = (cs.dropout(rate=0.3) >> nn.Linear(3, 1, dtype=dtype)) @ cs.Id() >> nn.mse_loss
    loss = cs.Id() @ cs.Swap() >> loss
    options = {"loss": loss, "batch_size": 16, "pass_seed": True, "seed": 3}
    whole, path = fit((X, Y), steps=15, **options), tmp_path / "run"
    for steps in (0, 7, 15, 15):
        resumed = fit((X, Y), steps=steps, checkpoint=path, **options)
    assert_same(resumed, whole)


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    path = tmp_path / "run"
    fit((X, Y), steps=2, checkpoint=path)
    before = path.read_bytes()
    for options, message in [
        ({"steps": 1}, "is at step 2, past the 1 of this run"),
        ({"seed": 1}, "its seed is 0 there, and 1 here"),
        ({"batch_size": 5}, "batch_size is 32 there"),
        ({"optimizer": optim.SGD(1)}, "optimiser's mean.fc.*absent here"),
        ({"loss": nn.Linear(3, 1, name="other") @ cs.Id() >> nn.mse_loss}, "other.weight is absent there"),
    ]:
        with pytest.raises(cs.CheckError, match=message):
            fit((X, Y), checkpoint=path, **{"steps": 4} | options)
    assert path.read_bytes() == before
    for damaged in (before[:-5], before[:-8] + bytes(8), b"", b"text"):
        path.write_bytes(damaged)
        with pytest.raises(cs.FormatError, match="not a checkpoint"):
            fit((X, Y), checkpoint=path)


def changed(x):
    return np.where(np.arange(len(x))[:, None] == len(x) - 1, x + 1, x)


@pytest.mark.parametrize(
    ("data", "other"),
    [
        ((X, Y), (X, changed(Y))),
        (BATCHES, [BATCHES[0], (BATCHES[1][0], changed(BATCHES[1][1])), *BATCHES[2:]]),
        (BATCHES.__getitem__, lambda step: BATCHES[3 - step]),
    ],
)
def test_a_checkpoint_of_other_data_goes_on_only_when_asked(tmp_path, data, other):
    path = tmp_path / "run"
    fit(data, steps=2, checkpoint=path)
    with pytest.raises(cs.CheckError, match="trained on other data"):
        fit(other, steps=3, checkpoint=path)
    assert fit(other, steps=3, checkpoint=path, strict=False).steps == 3
    assert fit(other, steps=4, checkpoint=path).steps == 4


def test_a_loss_is_known_by_what_it_computes(tmp_path):
    def loss(activation=cs.relu, error=nn.mse_loss):
        return (nn.Linear(3, 1, name="fc") >> activation) @ cs.Id() >> error

    options = {"steps": 2, "checkpoint": tmp_path / "run"}
    fit((X, Y), loss(), **options)
    for other in (loss(cs.Id()), loss(cs.gelu), loss(error=nn.l1_loss)):
        with pytest.raises(cs.CheckError, match="trained on another loss"):
            fit((X, Y), other, **options)
    rewritten = loss(error=cs.trace(lambda p, y: ((y - p) ** 2).mean()))
    assert fit((X, Y), rewritten, **options).steps == 2


def test_another_rate_of_dropout_is_another_loss(tmp_path):
    def loss(rate):
        return (nn.Linear(3, 4) >> nn.Dropout(rate) >> nn.Linear(4, 1)) @ cs.Id() >> nn.mse_loss

    fit((X, Y), loss(0.1), steps=2, checkpoint=tmp_path / "run")
    with pytest.raises(cs.CheckError, match="trained on another loss"):
        fit((X, Y), loss(0.5), steps=3, checkpoint=tmp_path / "run")
    assert fit((X, Y), loss(0.1), steps=3, checkpoint=tmp_path / "run").steps == 3


def test_a_checkpoint_does_not_replace_the_frozen_parameters_that_are_given(tmp_path):
    options = {"frozen": "fc.bias", "checkpoint": tmp_path / "run"}
    run = fit((X, Y), params=LOSS.init(0), **options)
    assert fit((X, Y), params=run.params, epochs=2, **options).steps == 4
    with pytest.raises(cs.CheckError, match=r"its frozen 'fc\.bias' is not the one given"):
        fit((X, Y), params=LOSS.init(1), epochs=3, **options)


def test_a_run_that_failed_at_once_leaves_nothing_in_the_way(tmp_path):
    with pytest.raises(cs.CospanError, match="nan at step 1"):
        fit((X * np.nan, Y), checkpoint=tmp_path / "run")
    assert_same(
        fit((X, Y), params=LOSS.init(5), checkpoint=tmp_path / "run"), fit((X, Y), params=LOSS.init(5))
    )


def test_half_parameters_resume_from_a_checkpoint_without_their_copies(tmp_path):
    path, params = str(tmp_path / "run"), {name: x.astype("f2") for name, x in LOSS.init(0).items()}
    run = fit((X, Y), params=params, steps=2)
    tensors = {"losses": run.losses, "step": run.state["step"]}
    for group, arrays in {
        "params": run.params,
        "mean": run.state["mean"],
        "square": run.state["square"],
    }.items():
        tensors |= {f"{group}/{name}": x for name, x in arrays.items()}
    metadata = {"format": "cospan checkpoint 1", "settings": json.dumps(run.settings)}
    save_file(tensors, path, metadata | {"crc32": runs._checksum(tensors)})
    np.testing.assert_equal(optim.Run.load(path).state["f32_params"], run.params)
    resumed = fit((X, Y), params=params, steps=4, checkpoint=path)
    np.testing.assert_allclose(resumed.losses, fit((X, Y), params=params, steps=4).losses, rtol=1e-2)


def test_a_loss_that_needs_its_batch_size_and_batches_of_other_shapes():
    layer = nn.Linear(3, 1, name="fc")
    unrolled = cs.trace(lambda x: sum(layer(row).sum() ** 2 for row in x))
    batches = [X[:2], X[2:5], X[5:7], X[:8].reshape(4, 2, 3)]
    params, losses = layer.init(0), []
    for x in batches:
        value, gradient = cs.value_and_grad(unrolled, "params")(x, params=params)
        params = {path: params[path] - 0.01 * gradient[path] for path in params}
        losses.append(value)
    np.testing.assert_allclose(fit(batches, unrolled, optim.SGD(0.01)).losses, losses, rtol=1e-4)


def test_ragged_examples():
    rows = [rng.integers(0, 2, length) for length in rng.integers(1, 9, 40)]
    labels = np.array([int(row.mean() > 0.5) for row in rows])
    loss = (nn.Embedding(2, 2) >> cs.mean(axis=1)) @ cs.Id() >> nn.cross_entropy
    run = fit((cs.Ragged.from_rows(rows), labels), loss, optim.AdamW(0.3), epochs=20, batch_size=16)
    assert run.losses[-6:].mean() < 0.25


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:9]), {}, "same number of examples"),
        ((X[:0], Y[:0]), {}, "at least 1"),
        (X, {}, "takes 2 inputs from the data, which give 1"),
        ((X, Y[:, 0]), {}, "one target for each prediction"),
        ((X * np.nan, Y), {}, "the loss is nan at step 1"),
        ((X, Y), {"steps": 1, "epochs": 1}, "not both"),
        ((X, Y), {"batch_size": 0}, "batch_size is an integer from 1 up"),
        (BATCHES, {"batch_size": 4}, "in batches already"),
        (iter(BATCHES), {"epochs": 2}, "only once"),
        ([], {"steps": 3}, "no batches"),
        (lambda step: BATCHES[0], {}, "needs steps="),
        ("digits.csv", {}, "the data are"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(cs.CospanError, match=message):
        fit(data, **options)
