from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterprobe import InputError
from counterprobe.evidence import explain, shapley
from tests.evidence.cases import SIZES, network, noise

GAMES = st.tuples(st.integers(2, 6), st.integers(0, 1000))


def random_game(players, seed):
    worth = np.random.default_rng(seed).normal(size=2**players)
    return lambda members: worth[members @ 2 ** np.arange(players)]


def assert_equals_shapiq(values, interactions, game):
    from shapiq import ExactComputer

    oracle = ExactComputer(game=game, n_players=len(values))
    singles, pairs = oracle("SV", order=1), oracle("SII", order=2)
    assert values == pytest.approx([singles[(n,)] for n in range(len(values))], abs=1e-5)
    for pair in combinations(range(len(values)), 2):
        assert interactions[pair] == pytest.approx(pairs[pair], abs=1e-5)


@pytest.mark.parametrize("players", [2, 3, 5])
def test_values_and_interactions_equal_shapiqs(players):
    found = shapley(game := random_game(players, 0), players)
    assert_equals_shapiq(found.values, found.interactions, game)


@pytest.mark.parametrize("model", ["early-concat", "mofe"])
def test_a_networks_values_equal_shapiqs_with_the_class_held_fixed(model):
    predictor, features = network(model), noise()
    found = explain(predictor, features, value="logit")

    @torch.no_grad()
    def outputs(members):
        visible = {n: torch.tensor(members[:, [m] * 12]) for m, n in enumerate(SIZES)}
        shown = {n: torch.tensor(features[n]) * visible[n][..., None] for n in SIZES}
        result = predictor(shown, visible)
        return result["logits"][:, found.logits.argmax()].numpy(), result["intensity"].numpy()

    for column in (0, 1):
        own = found.shapley.values[:, column], found.shapley.interactions[..., column]
        assert_equals_shapiq(*own, lambda members, column=column: outputs(members)[column])


@given(GAMES)
def test_efficiency(case):
    game, players = random_game(*case), case[0]
    found = shapley(game, players)
    none, everyone = game(np.array([[False] * players, [True] * players]))
    assert found.values.sum() == pytest.approx(everyone - none)
    assert found.shares.sum() == pytest.approx(1)
    assert abs(found.residual) < 1e-12


@given(GAMES)
def test_symmetry(case):
    game, swap = random_game(*case), [1, 0, *range(2, case[0])]
    found = shapley(lambda members: game(members) + game(members[:, swap]), case[0])
    assert found.values[0] == pytest.approx(found.values[1])


@given(GAMES)
def test_a_null_player_gets_exactly_nothing(case):
    game = random_game(*case)
    found = shapley(lambda members: game(members[:, 1:]), case[0] + 1)
    assert found.values[0] == 0
    assert not found.interactions[0].any()


def test_a_constant_game_has_shares_of_zero_and_a_bad_one_is_refused():
    assert shapley(lambda members: np.ones(len(members)), ["a", "b"]).shares.tolist() == [0, 0]
    with pytest.raises(InputError, match="4 non-finite"):
        shapley(lambda members: np.full(len(members), -np.inf), 2)
    with pytest.raises(InputError, match="1 to 16 players"):
        shapley(np.sum, 40)


def test_a_string_names_one_player_with_each_letter():
    assert shapley(lambda members: members.sum(axis=1), "TAV").players == ("T", "A", "V")
