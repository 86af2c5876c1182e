"""Update rules, clipping and schedules, against their formulas and against PyTorch."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, nn, optim

rng = np.random.default_rng(0)


def descend(optimizer, params, gradients):
    state = optimizer.init(params)
    for gradient in gradients:
        params, state = optimizer.update(params, state, gradient)
    assert state["step"] == len(gradients)
    return params


def test_momentum():
    assert descend(optim.SGD(0.5, 0.5), np.array([8.0]), [np.array([2.0])] * 3) == 8 - 0.5 * (2 + 3 + 3.5)


def test_adam_moves_by_its_rate_under_a_constant_gradient():
    params = {"layer": {"weight": np.ones(2), "bias": np.ones(2)}, "count": np.array(3)}
    gradient = {"layer": dict.fromkeys(("weight", "bias"), np.array([100.0, -0.1]))}
    updated = descend(optim.AdamW(0.1, weight_decay=1, no_decay="*.bias"), params, [gradient] * 2)
    np.testing.assert_allclose(updated["layer"]["bias"], [0.8, 1.2], rtol=1e-6)
    np.testing.assert_allclose(updated["layer"]["weight"], [0.8 * 0.9 - 0.1, 1], rtol=1e-6)
    assert updated["count"] == 3


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3}),
    ],
)
def test_against_pytorch(name, options):
    torch = pytest.importorskip("torch")
    params, *gradients = [{"a": rng.normal(size=(2, 3)), "b": rng.normal(size=3) * k} for k in range(1, 8)]
    theirs = {path: torch.tensor(value) for path, value in params.items()}
    peer = getattr(torch.optim, name)(theirs.values(), lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 6, 0.01)
    for gradient in gradients:
        for path, value in theirs.items():
            value.grad = torch.tensor(gradient[path])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 5)
        peer.step()
        schedule.step()
    ours = getattr(optim, name)(optim.cosine_decay(0.1, 6, end=0.01), clip_norm=5, **options)
    for path, value in descend(ours, params, gradients).items():
        np.testing.assert_allclose(value, theirs[path], atol=1e-6)


def test_clipping():
    gradients = {"a": np.array([3.0, 0.0], np.float32), "b": np.array(-4.0)}
    clipped = optim.clip_by_norm(2.5)(gradients)
    assert (clipped["a"].tolist(), clipped["a"].dtype, clipped["b"]) == ([1.5, 0], np.float32, -2)
    assert optim.clip_by_norm(6)(gradients)["b"] == -4
    assert optim.clip_by_norm(1)(np.zeros(2)).tolist() == [0, 0]
    assert descend(optim.SGD(1, clip_value=0.5), np.zeros(2), [np.array([0.25, -9])]).tolist() == [-0.25, 0.5]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_decay(4, 5, warmup=2, end=1), [2, 4, 4, 3, 2, 1, 1]),
        (optim.cosine_decay(4, 3), [4, 3, 1, 0, 0]),
        (optim.exponential_decay(8, 0.5, every=2), [8, 8, 4, 4, 2]),
    ],
)
def test_schedules(schedule, rates):
    np.testing.assert_allclose(schedule(np.arange(len(rates))), rates, atol=1e-12)
    assert descend(optim.SGD(schedule), np.zeros(()), [np.ones(())] * len(rates)) == pytest.approx(
        -sum(rates)
    )


def test_a_rule_and_a_schedule_of_ones_own():
    def signs(params, state, grads, rate):
        return {k: params[k] - rate * np.sign(g) for k, g in grads.items()}, {"step": state["step"] + 1}

    optimizer = optim.Optimizer(signs, lambda step: 1 / (1 + step))
    assert descend(optimizer, {"w": np.zeros(1)}, [{"w": np.array([9.0])}] * 2)["w"] == -1.5


def test_halves_keep_their_state_in_f32():
    optimizer, params = optim.AdamW(0.25), {"w": np.ones(2, cs.bf16.numpy)}
    updated, state = optimizer.update(params, optimizer.init(params), params)
    assert (updated["w"].dtype, state["square"]["w"].dtype) == (cs.bf16.numpy, np.float32)
    assert updated["w"].tolist() == [0.74609375] * 2


def halving(params, state, grads, rate):
    return {"other": params["other"], "w": params["w"] - rate * grads["w"] / 2}, {"step": state["step"] + 1}


@pytest.mark.parametrize("dtype", [np.float16, cs.bf16.numpy])
@pytest.mark.parametrize("optimizer", [optim.SGD(1e-4), optim.AdamW(1e-4), optim.Optimizer(halving, 2e-4)])
def test_steps_below_the_rounding_of_halves_add_up(optimizer, dtype):
    params, gradients = {"w": np.ones(2, dtype), "other": np.ones(2, dtype)}, [{"w": np.ones(2, dtype)}] * 100
    wide = descend(optimizer, {name: x.astype("f4") for name, x in params.items()}, gradients)["w"]
    got = descend(optimizer, params, gradients)["w"]
    assert got.dtype == dtype and got.tolist() == wide.astype(dtype).tolist() != [1, 1]


def test_a_half_parameter_that_is_set_between_steps_wins_over_its_copy():
    optimizer, ones = optim.SGD(0.5), {"w": np.ones(1, "f2")}
    assert optimizer.update({"w": np.float16([8])}, optimizer.init(ones), ones)[0]["w"] == 7.5
    assert "f32_params" not in optimizer.init(ones, frozen="w")


@pytest.mark.slow
def test_adam_on_shares_follows_the_clear_for_gradients_of_any_size():
    optimizer, sizes = optim.AdamW(1e-3), np.array([0, *10.0 ** np.arange(-10, 7)])
    trio = cs.Replicated("a", "b", "c")
    private = cs.mpc.protect(optimizer.update, inputs=["a", "a", "b"], output="a", on=trio)
    start = {"w": np.zeros(len(sizes))}
    clear = mixed = start, optimizer.init(start)
    for step in range(6):
        gradient = {"w": sizes * rng.uniform(-1, 2, len(sizes))}
        clear = optimizer.update(*clear, gradient)
        mixed = (private if step < 4 else optimizer.update)(*mixed, gradient)
        np.testing.assert_allclose(mixed[0]["w"], clear[0]["w"], atol=2e-5)
    np.testing.assert_allclose(mixed[1]["square"]["w"][5:], clear[1]["square"]["w"][5:], rtol=1e-3)


@pytest.mark.slow
def test_large_gradients_are_clipped_on_shares():
    private = cs.mpc.protect(optim.clip_by_norm(5), inputs=["a"], output="a", on=cs.Replicated("a", "b", "c"))
    np.testing.assert_allclose(private(np.array([3e5, -4e5])), [3, -4], rtol=1e-5)


def test_a_step_is_one_diagram_that_is_saved_and_compiled():
    loss = (nn.Linear(3, 4, name="body") >> cs.tanh >> nn.Linear(4, 1, name="head")) @ cs.Id() >> nn.mse_loss
    optimizer = optim.AdamW(optim.cosine_decay(0.1, 9, warmup=2), clip_norm=0.1)
    step = optim.training_step(loss, optimizer, frozen="body")
    assert cs.from_text(step.to_text()) == step
    first = params = loss.init(0) | {"unused": np.ones(2, np.float32)}
    state = optimizer.init(params, frozen="body")
    assert "body.weight" not in state["mean"]
    fast = step.compile(params, state, f32["b", 3], f32["b", 1], state={0: 0, 1: 1})
    fast.set_state({0: params, 1: state})
    for size in (5, 1, 8):
        batch = rng.random((size, 3), np.float32), rng.random((size, 1), np.float32)
        expected = loss(*batch, params=params)
        params, state, value = step(params, state, *batch)
        np.testing.assert_allclose([value, fast(*batch)], expected, rtol=1e-5)
    for path, value in fast.state[0].items():
        np.testing.assert_allclose(value, params[path], rtol=1e-5)
        assert np.array_equal(value, first[path]) != path.startswith("head")


def test_further_results_follow_the_loss():
    loss = nn.Linear(2, 1, name="fc") >> cs.Copy() >> cs.sum @ cs.Id()
    params, optimizer = loss.init(0), optim.SGD(1)
    signature = optim.training_step(loss, optimizer).check(params, optimizer.init(params), f64["b", 2])
    assert signature.outputs[2:] == (f64[()], f64["b", 1])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: optim.SGD(-1), "lr is a number from 0 up"),
        (lambda: optim.SGD(float("nan")), "lr is a number"),
        (lambda: optim.SGD("0.1"), "lr is a number"),
        (lambda: optim.SGD(0.1, 1), "momentum is a number from 0 up, below 1"),
        (lambda: optim.AdamW(betas=0.9), "a pair"),
        (lambda: optim.AdamW(clip_norm=0), "above 0"),
        (lambda: optim.AdamW(cs.add), "a schedule maps"),
        (lambda: optim.cosine_decay(1, 5, warmup=5), "leaves none"),
        (lambda: optim.training_step(cs.sum, optim.AdamW), "needs an optimiser"),
        (lambda: descend(optim.SGD(1), {"w": np.ones(2)}, [{"w": np.ones(1)}]), "no parameter of that shape"),
        (lambda: descend(optim.AdamW(no_decay="bais"), {"bias": np.ones(1)}, [{}]), "did you mean 'bias'"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(cs.CheckError, match=message):
        attempt()


@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_clipping_measures_gradients_whose_squares_do_not_fit(size):
    clipped = optim.clip_by_norm(size)({"w": np.float32([6, 8]) * size})
    np.testing.assert_allclose(clipped["w"], [0.6 * size, 0.8 * size], rtol=1e-6)
