import numpy as np
import pytest

import cospan as cs
from cospan import Id, nn, optim

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(17, 3)).astype("f4"), rng.integers(2, size=17)
MODEL = nn.Linear(3, 2) >> nn.Dropout(0.2)
LOSS = MODEL @ Id() >> nn.cross_entropy


def accuracy(x, y):
    return MODEL(x).argmax(-1) == y


def fit(**options):
    return optim.fit(LOSS, (X[:8], Y[:8]), optim.SGD(0.1), batch_size=4, progress=False, **options)


def test_validation_and_metrics_are_means_over_all_the_examples(tmp_path):
    options = {"validation": (X[8:], Y[8:]), "checkpoint": tmp_path / "run"}
    fit(steps=2, **options)
    run = fit(steps=5, metrics=[accuracy], **options)
    assert run.history["step"].tolist() == [2, 4, 5]
    assert run.history["val_loss"][-1] == pytest.approx(LOSS(X[8:], Y[8:], params=run.params))
    hits = MODEL(X[8:], params=run.params).argmax(-1) == Y[8:]
    assert run.history["accuracy"][-1] == pytest.approx(hits.mean())
    assert np.isnan(run.history["accuracy"][0])
    assert all(word in run._repr_svg_() for word in ("validation", "accuracy"))


def test_a_callback_stops_early():
    seen = []

    def callback(progress):
        seen.append(progress)
        return progress.step == 3 and bool(progress.params)

    run = fit(steps=50, callback=callback, validation=iter([(X, Y)]))
    assert [each.loss for each in seen] == run.losses.tolist()
    assert [list(each.metrics) for each in seen] == [[], ["val_loss"], []]
    assert run.history["step"].tolist() == [2, 3]
    np.testing.assert_array_equal(seen[-1].params["linear_0.bias"], run.params["linear_0.bias"])
    with pytest.raises(cs.CospanError, match="inside the callback"):
        _ = seen[0].params


@pytest.mark.parametrize(
    "options",
    [{"metrics": {"m": cs.exp}}, {"metrics": [accuracy] * 2}, {"validation": (X, Y[1:])}, {"callback": 3}],
)
def test_bad_options_are_refused_before_any_step(options):
    with pytest.raises(cs.CheckError):
        fit(**options)
