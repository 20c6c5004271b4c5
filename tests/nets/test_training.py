"""One network: its steps, its stopping, its weights, and what goes wrong."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import TimeSeriesSplit
from torch import nn
from torch.nn import functional
from torch.optim import SGD, lr_scheduler

from tests.nets.support import (
    NEW_X,
    NEW_Y,
    QUICK,
    VALUES,
    X,
    Y,
    blobs,
    network,
    train_plainly,
    trained,
    weights_of,
)
from torchens import AdaBoostClassifier, BaggingClassifier, NeuralClassifier, NeuralRegressor
from torchens.nets.fresh import is_as_made

WHOLE = {"pretrained": True, "epochs": 5, "batch_size": 999, "optimizer": partial(SGD, lr=0.3)}
WEIGHTS = np.linspace(0.1, 3, len(Y))


@pytest.mark.parametrize(
    "loss",
    [None, nn.CrossEntropyLoss(), functional.cross_entropy, nn.CrossEntropyLoss(reduction="none")],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_steps_are_those_of_a_plain_loop(loss, weights):
    module, shares = network(), torch.tensor(np.ones(len(Y)) if weights is None else weights)

    def weighted(outputs, y):
        return (
            functional.cross_entropy(outputs, y, reduction="none").double() @ shares / shares.sum()
        )

    model = NeuralClassifier(module, loss=loss, **WHOLE).fit(X, Y, weights)
    train_plainly(module, X, Y, 5, SGD(module.parameters(), 0.3), weighted)
    assert_allclose(weights_of(model.module_), weights_of(module), atol=1e-5)


@pytest.mark.parametrize("tail", [nn.Identity(), nn.Flatten(0)], ids=["column", "flat"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)], ids=["y flat", "y column"])
def test_a_single_output_is_never_broadcast(tail, shape):
    module, y = network(n_outputs=1), (VALUES - VALUES.mean()) / VALUES.std()
    model = NeuralRegressor(nn.Sequential(module, tail), loss=lambda a, b: (a - b) ** 2, **WHOLE)
    model.fit(X, y.reshape(shape))
    train_plainly(module, X, y[:, None], 5, SGD(module.parameters(), 0.3), functional.mse_loss)
    assert_allclose(model.predict(X), module(torch.tensor(X)).detach()[:, 0], atol=1e-5)


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_one_logit_serves_two_classes(loss):
    module, y = network(n_outputs=1), (Y == 1).astype(np.float32)
    model = NeuralClassifier(module, loss=loss, **WHOLE).fit(X, y)
    train_plainly(module, X, y[:, None], 5, SGD(module.parameters(), 0.3), nn.BCEWithLogitsLoss())
    expected = module(torch.tensor(X)).sigmoid().detach()[:, 0]
    assert_allclose(model.predict_proba(X)[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (partial(lr_scheduler.StepLR, step_size=2, gamma=0.1), [0.1, 0.1, 0.01, 0.01]),
        ("cosine", [0.05 + 0.05 * np.cos(np.pi * step / 12) for step in (2, 5, 8, 11)]),
        (
            partial(lr_scheduler.CyclicLR, base_lr=0, max_lr=1, step_size_up=20),
            [0.1, 0.25, 0.4, 0.55],
        ),
    ],
)
def test_schedulers_set_the_rate(scheduler, rates):
    settings = {"epochs": 4, "batch_size": 40, "lr": 0.1, "optimizer": "sgd"}
    model = NeuralClassifier(network(), scheduler=scheduler, **settings).fit(X, Y)
    assert_allclose(model.history_["learning_rate"], rates)


def test_early_stopping_keeps_the_best_epoch():
    noise = np.random.default_rng(0).permutation(Y)
    y, settings = np.where(np.arange(120) % 2, Y, noise), {"lr": 0.05, "random_state": 0}
    model = NeuralClassifier(network(), n_iter_no_change=6, calibrate=False, **settings)
    losses = model.set_params(scheduler="plateau").fit(X, y, eval_set=(NEW_X, NEW_Y)).history_
    assert model.n_epochs_ == np.argmin(losses["eval/loss"]) + 1 == len(losses["eval/loss"]) - 6
    assert log_loss(NEW_Y, model.predict_proba(NEW_X)) == pytest.approx(min(losses["eval/loss"]))
    assert losses["learning_rate"][-1] < 0.05


def test_a_metric_picks_the_epoch():
    model = NeuralClassifier(network(), metric="accuracy", early_stopping=True, **QUICK)
    scores = model.set_params(lr=0.003).fit(X, Y, eval_set=(NEW_X, NEW_Y)).history_["eval/score"]
    assert model.score(NEW_X, NEW_Y) == pytest.approx(max(scores))
    assert min(scores) < max(scores)


class Spy(nn.Linear):
    def __init__(self, seen):
        super().__init__(4, 3)
        self.note = lambda x: seen.append(x[:, 3].long().tolist())

    def forward(self, x):
        if self.training:
            self.note(x)
        return super().forward(x / 100)


NUMBERED = np.column_stack([X[:, :3], np.arange(120)])


def test_a_group_is_held_out_whole():
    seen, groups = [], np.arange(120) // 10
    NeuralClassifier(Spy(seen), scale=False, early_stopping=True, **QUICK).fit(
        NUMBERED, Y, groups=groups
    )
    counts = np.bincount(groups[np.unique(np.concatenate(seen))], minlength=12)
    assert set(counts) == {0, 10}


def test_the_latest_rows_validate_and_are_then_learned():
    seen = []
    model = NeuralClassifier(
        Spy(seen), scale=False, early_stopping=True, cv=TimeSeriesSplit(2), **QUICK
    )
    model.fit(NUMBERED, Y)
    assert set(np.concatenate(seen[:12])) == set(range(80))
    assert sorted(np.concatenate(seen[12:])) == sorted(list(range(120)) * model.n_epochs_)


def test_batch_norm_survives_an_odd_row_and_rows_are_independent():
    rows, y = blobs(129)
    module = network(middle=partial(nn.BatchNorm1d, 16))
    model = NeuralClassifier(module, **QUICK | {"batch_size": 32}).fit(rows.astype(float), y)
    assert model.train().score(NEW_X, NEW_Y) > 0.9
    assert_allclose(model.predict_proba(NEW_X[:1]), model.predict_proba(NEW_X)[:1], atol=1e-6)


def test_mixed_precision_trains_in_bfloat16_and_keeps_float32_weights():
    kinds, module = set(), network()
    module[0].register_forward_hook(lambda layer, _, out: kinds.add((layer.training, out.dtype)))
    model = NeuralClassifier(module, mixed_precision=True, **QUICK).fit(X, Y)
    assert model.score(NEW_X, NEW_Y) > 0.9
    assert kinds == {(True, torch.bfloat16), (False, torch.float32)}
    assert weights_of(model).dtype == torch.float32


@pytest.mark.parametrize(
    "module",
    [network(2, 2), network(5, 2), nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 2))],
    ids=["a number a column", "room for flags", "lazy"],
)
def test_a_table_suits_itself_to_the_first_layer(module):
    frame = pd.DataFrame({"city": ["Bern", "Lima", "Oslo"] * 40, "size": X[:, 3]})
    frame.loc[::7, "size"] = np.nan
    assert (
        NeuralClassifier(module, **QUICK | {"epochs": 30}).fit(frame, Y == 1).score(frame, Y == 1)
        == 1
    )


def test_the_gradient_in_x_is_the_modules(device):
    model = NeuralClassifier(network(), **QUICK).fit(X, Y)
    x, twin = (torch.tensor(NEW_X, device=device, requires_grad=True) for _ in range(2))
    model(x)[:, 0].sum().backward()
    model.module_(twin).softmax(1)[:, 0].sum().backward()
    torch.testing.assert_close(x.grad, twin.grad)


@pytest.mark.parametrize("ensemble", [BaggingClassifier, AdaBoostClassifier])
def test_a_plain_module_is_a_member_and_stays_as_it_was(ensemble):
    module = nn.Sequential(nn.Flatten(), network(width=128))
    before, (rows, y) = copy.deepcopy(module), blobs(15)
    model = ensemble(module, n_estimators=1, random_state=0).fit(rows.reshape(-1, 2, 2), y)
    assert model.score(NEW_X.reshape(-1, 2, 2), NEW_Y) > 0.9
    assert_array_equal(weights_of(module), weights_of(before))
    assert module.training


FRESH = {
    "dense": network,
    "norm": lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.PReLU()),
    "text": lambda: nn.Sequential(nn.Embedding(50, 8, 0), nn.LSTM(8, 8)),
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 32),
    "tiny": lambda: nn.Linear(1, 1),
}


@pytest.mark.parametrize("kind", FRESH)
def test_new_modules_are_told_from_trained_ones(kind):
    assert all(is_as_made(FRESH[kind]()) for _ in range(10))
    module = FRESH[kind]()
    for part in module.parameters():
        part.data += torch.randn_like(part).sign() * (2.1 if kind == "tiny" else 0.02)
    assert not is_as_made(module)


def test_trained_weights_are_kept_unless_the_user_says_otherwise():
    module, settings = trained(), {"epochs": 1, "lr": 1e-9, "random_state": 0}
    kept = NeuralClassifier(module, **settings).fit(X, Y)
    assert_allclose(weights_of(kept), weights_of(module), atol=1e-6)
    redrawn = NeuralClassifier(module, pretrained=False, **settings).fit(X, Y)
    assert_array_equal(
        weights_of(redrawn), weights_of(NeuralClassifier(network(), **settings).fit(X, Y))
    )


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (
            NeuralClassifier(network(n_outputs=5)),
            Y,
            r"Sequential returns shape \(16, 5\).*\(16, 3\)",
        ),
        (NeuralClassifier(network(n_outputs=1)), Y, r"returns shape \(16, 1\)"),
        (NeuralRegressor(network(n_outputs=1)), X[:, :2], r"returns shape \(16, 1\).*\(16, 2\)"),
        (NeuralClassifier(network(n_inputs=7)), Y, r"Sequential fails on a batch of .*\(16, 4\)"),
        (NeuralClassifier(network().append(nn.Softmax(1))), Y, "returns probabilities"),
        (NeuralClassifier(network().requires_grad_(False)), Y, "no weights to train"),
        (NeuralClassifier(network(n_outputs=1).append(nn.Sigmoid())), Y > 0, "last sigmoid"),
        (NeuralClassifier(network(), loss=nn.CrossEntropyLoss), Y, "an instance"),
        (NeuralClassifier(network(), scheduler=lr_scheduler.StepLR), Y, "step_size"),
        (NeuralClassifier(), Y, "module must be"),
        (NeuralClassifier(network(), optimizer="lion"), Y, "optimizer must be"),
        (NeuralClassifier(network(), loss="gaussian"), Y, "loss must be"),
        (NeuralClassifier(network(), epochs=0), Y, "epochs must be"),
        (
            NeuralRegressor(network(n_outputs=1), loss=lambda a, b: (a - b[:, 0]) ** 2),
            VALUES,
            r"loss of .* returns \(16, 16\)",
        ),
        (
            NeuralRegressor(network(4, 1, nn.ReLU), optimizer="sgd", lr=1e3),
            VALUES,
            "Sequential diverged in epoch 1.*Lower lr",
        ),
    ],
)
def test_a_fault_is_named(model, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, y)


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)[:, :3]


@pytest.mark.parametrize(
    "module", [Viewing(2, 2, 1), nn.Sequential(nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(4, 3))]
)
def test_convolutions_take_the_steps_of_a_plain_loop_in_either_layout(module):
    images = X.reshape(-1, 2, 2, 1)
    model = NeuralClassifier(module, **WHOLE).fit(images, Y)
    train_plainly(module, images, Y, 5, SGD(module.parameters(), 0.3))
    assert_allclose(weights_of(model), weights_of(module), atol=1e-5)


class Stars(nn.Module):
    def forward(self, x):
        return 4 * x.sigmoid().squeeze(1) + 1


@pytest.mark.parametrize(
    ("ending", "loss", "y"),
    [
        (nn.Identity(), nn.L1Loss(), 2e5 + 5e4 * VALUES),
        (nn.Identity(), nn.MSELoss(), 1e-4 * VALUES),
        (nn.Softplus(), None, 100 * np.exp(VALUES / 3)),
        (Stars(), None, 3 + np.tanh(VALUES / 2)),
    ],
    ids=["large", "small", "positive", "bounded"],
)
def test_targets_get_units_that_suit_the_module_and_the_loss(ending, loss, y):
    model = NeuralRegressor(
        network(n_outputs=1).append(ending), loss=loss, **QUICK | {"epochs": 25}
    )
    assert model.fit(X, y).score(X, y) > 0.95


def test_a_loss_may_take_outputs_for_logarithms():
    model = NeuralRegressor(
        network(n_outputs=1), loss=nn.PoissonNLLLoss(), **QUICK | {"epochs": 50}
    )
    assert model.fit(X, np.exp(3 + VALUES / 3)).score(X, 3 + VALUES / 3) > 0.9


@pytest.mark.parametrize(("factor", "offset"), [([1, 1, 1e3, 1e3], 0), (1, 1e4), (1e-3, 0)])
def test_columns_of_awkward_sizes_are_scaled(factor, offset):
    model = NeuralClassifier(network(), **QUICK).fit(X * factor + offset, Y)
    assert model.score(NEW_X * factor + offset, NEW_Y) > 0.9
    with pytest.warns(UserWarning, match="unscaled"):
        NeuralClassifier(trained(), **QUICK).fit(X * factor + offset, Y)


def test_trained_embeddings_are_kept_though_any_value_could_be_drawn():
    module = nn.Sequential(nn.Embedding(3, 3), nn.Flatten())
    train_plainly(module, Y[:, None], Y, 3, SGD(module.parameters(), 0.1))
    assert not is_as_made(module)
    assert not is_as_made(copy.deepcopy(module))


def test_a_frozen_backbone_stays_as_it_is():
    backbone = nn.BatchNorm1d(4).requires_grad_(False)
    model = NeuralClassifier(nn.Sequential(backbone, network()), **QUICK).fit(X, Y)
    torch.testing.assert_close(model.module_[0].cpu().state_dict(), backbone.state_dict())


class Unruly(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x)
        return functional.dropout(self.kept, 0.1)


def test_a_module_may_keep_activations_and_draw_as_it_predicts():
    module = Unruly(4, 3)
    module(torch.tensor(X))
    before = torch.get_rng_state()
    model = NeuralClassifier(module, **QUICK).fit(X, Y)
    assert_array_equal(model.predict_proba(X), model.predict_proba(X))
    assert_array_equal(weights_of(copy.deepcopy(model.module_)), weights_of(model))
    assert torch.get_rng_state().equal(before)


def test_a_scheduler_can_step_with_each_batch():
    warm_up = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 10)
    model = NeuralClassifier(network(), scheduler=warm_up, scheduler_interval="step", **QUICK)
    assert_allclose(model.fit(X, Y).history_["learning_rate"][:2], [0.006, 0.015])


@pytest.mark.parametrize(("width", "rate"), [(16, 0.01), (320, 0.002), (1000, 0.001)])
def test_the_default_rate_falls_with_the_width(width, rate):
    model = NeuralClassifier(network(width=width), epochs=1).fit(X, Y)
    assert model.history_["learning_rate"] == pytest.approx([rate])


@pytest.mark.parametrize(
    "settings", [{"lr": 0.02}, {"lr": 0.02, "weight_decay": 0.3}], ids=["usual", "given"]
)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_named_optimiser_takes_the_steps_of_torchs_own(kind, settings):
    module = network()
    named, own = (
        NeuralClassifier(module, random_state=0, **WHOLE | settings | {"optimizer": optimizer})
        for optimizer in (kind.__name__.lower(), kind)
    )
    assert_allclose(named.fit(X, Y).predict_proba(X), own.fit(X, Y).predict_proba(X), atol=1e-6)
