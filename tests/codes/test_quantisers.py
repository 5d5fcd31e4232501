import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin
from vector_quantize_pytorch import FSQ

from counterprobe import InputError
from counterprobe.codes import Tokenizer, Training, fit_tokenizer, held_out, transfer
from counterprobe.codes.model import quantisers
from counterprobe.codes.model.quantisers import quantise
from counterprobe.codes.settings import levels_for
from tests.codes import generated

STORED = Path(__file__).parents[1] / "released" / "tokenizer-format-1"
SMALL = Training((3, 2, 2), hidden=8, steps=20, batch_rows=32)


@pytest.mark.parametrize("levels", [(2,) * 12, (7, 5, 5, 5, 5), (8, 6, 5)])
def test_the_quantiser_agrees_with_vector_quantize_pytorch(levels):
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(2000, len(levels), generator=generator, requires_grad=True)
    # Its first dimension is the least significant, and ours the most.
    theirs, numbers = FSQ(list(levels[::-1]), preserve_symmetry=True)(latent.flip(-1)[None])
    ours = quantise(latent, torch.tensor(levels))[0]
    torch.testing.assert_close(ours, theirs[0].flip(-1))
    gradients = [torch.autograd.grad(values.sum(), latent)[0] for values in (ours, theirs)]
    torch.testing.assert_close(*gradients)

    tokenizer = Tokenizer(len(levels), levels, 4)
    tokenizer.encoder.load_state_dict(
        {"weight": torch.eye(len(levels)), "bias": torch.zeros(len(levels))}
    )
    assert tokenizer.encode(latent).tolist() == numbers[0].tolist()


def test_a_planted_6_mer_comes_through_the_autoencoder(rfam):
    entries = rfam.entries[::6]
    texts, names = [e.text for e in entries], [e.family for e in entries]
    x = generated.planted(texts, 6)
    tokenizer = fit_tokenizer(x, rows=~held_out(texts, families=names))
    outcome = transfer(tokenizer.encode(x), texts, families=names, shuffles=3, explain=False)
    assert outcome.metrics["accuracy"] > 0.9


def test_offset_and_scale_do_not_collapse_the_codebook(corpus):
    x = generated.planted(corpus[0], 2) * 40 + 1000
    tokenizer = fit_tokenizer(x, Training((2,) * 6, hidden=32, steps=200, batch_rows=128))
    assert len(np.unique(tokenizer.encode(x))) >= 16


def test_a_fit_depends_on_its_seed_and_its_rows_alone():
    x = np.random.default_rng(0).normal(size=(200, 5))
    state = torch.get_rng_state()
    first = fit_tokenizer(x[:100], SMALL).encode(x)
    assert torch.equal(state, torch.get_rng_state())
    spoilt = torch.tensor(np.r_[x[:100], x[100:] * np.nan])
    assert (fit_tokenizer(spoilt, SMALL, rows=np.arange(200) < 100).encode(x) == first).all()
    assert (fit_tokenizer(x[:100], SMALL, seed=1).encode(x) != first).any()


def test_more_starts_keep_the_fit_that_rebuilds_the_training_rows_best():
    x = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    fits = [fit_tokenizer(x, replace(SMALL, starts=starts), seed=1) for starts in (1, 2, 3, 6)]
    errors = [(fit(x) - x).square().mean().item() for fit in fits]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < errors[0]


def test_a_mask_for_other_rows_is_refused():
    with pytest.raises(InputError, match="special rows"):
        fit_tokenizer(np.ones((6, 2)), SMALL, rows=[True] * 4)


def test_a_saved_tokenizer_encodes_new_embeddings(tmp_path):
    x, new = np.random.default_rng(0).normal(3, 2, size=(2, 200, 5))
    tokenizer = fit_tokenizer(x, SMALL)
    tokenizer.save(tmp_path / "t.safetensors")
    loaded = Tokenizer.load(tmp_path / "t.safetensors")
    assert (loaded.encode(new) == tokenizer.encode(new)).all()
    with pytest.raises(InputError, match="4 wide"):
        loaded.encode(new[:, :4])
    new[7, 1] = np.inf
    with pytest.raises(InputError, match=r"Row 7: .* not finite"):
        loaded.encode(new)


def test_a_tokenizer_of_format_1_still_opens():
    """These two files are never to be written again."""
    expected = json.loads((STORED / "expected.json").read_text())
    tokenizer = Tokenizer.load(STORED / "tokenizer.safetensors")
    assert tokenizer.levels == (3, 2, 2)
    assert tokenizer.encode(expected["x"]).tolist() == expected["codes"]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"counterprobe.tokenizer": '{"format": 3}'}, "Upgrade"), (None, "not a counterprobe")],
)
def test_other_files_are_refused(tmp_path, metadata, message):
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "t", metadata)
    with pytest.raises(InputError, match=message):
        Tokenizer.load(tmp_path / "t")


def test_vocabularies():
    assert levels_for(4375) == (7, 5, 5, 5, 5)
    with pytest.raises(InputError, match="product of levels"):
        levels_for(4099)
    with pytest.raises(InputError, match="past the limit"):
        Training((2,) * 25)


def test_kmeans_gives_scikit_learns_nearest_centroid_and_is_saved(tmp_path):
    rng = np.random.default_rng(0)
    kinds = rng.integers(12, size=900)
    x = 10 * rng.normal(size=(12, 8))[kinds] + rng.normal(size=(900, 8)) + 1e4
    tokenizer = fit_tokenizer(x, SMALL, quantiser="kmeans")
    codes = tokenizer.encode(x)
    assert adjusted_rand_score(kinds, codes) == 1
    centroids = (tokenizer.centroids + tokenizer.centre).numpy()
    assert (codes == pairwise_distances_argmin(x, centroids.astype(float))).all()
    tokenizer.save(tmp_path / "t.safetensors")
    loaded = Tokenizer.load(tmp_path / "t.safetensors")
    assert (loaded.vocabulary, loaded.encode(x).tolist()) == (12, codes.tolist())


def test_kmeans_gives_few_distinct_rows_a_code_each(corpus):
    x = generated.planted(corpus[0], 2)
    assert fit_tokenizer(x, quantiser="kmeans").vocabulary == 16


def test_a_fit_in_which_some_rows_collide_looks_stuck():
    x = np.eye(10)[np.arange(1000) % 10]
    with pytest.warns(UserWarning, match="Even the best FSQ fit"):
        fit_tokenizer(x, Training((2, 2, 2), hidden=32, steps=200, batch_rows=64, starts=1))


def test_a_stuck_fit_starts_again_until_one_is_not(monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 5))
    once, thrice = (fit_tokenizer(x, replace(SMALL, starts=n), seed=1).encode(x) for n in (1, 3))
    assert (fit_tokenizer(x, SMALL, seed=1).encode(x) == once).all()
    stuck = [False, False, True, True]
    monkeypatch.setattr(quantisers, "inspect_fit", lambda *_: (0.1, stuck.pop()))
    assert (fit_tokenizer(x, SMALL, seed=1).encode(x) == thrice).all()
    assert not stuck


@pytest.mark.filterwarnings("error")
def test_a_quantiser_that_is_merely_small_does_not_look_stuck():
    with torch.inference_mode():
        fit_tokenizer(torch.randn(500, 16, generator=torch.Generator().manual_seed(0)), SMALL)


def test_a_mask_of_numbers_is_a_mask():
    x, mask = np.random.default_rng(0).normal(size=(50, 4)), np.arange(50) % 2
    fits = [fit_tokenizer(x, SMALL, rows=rows).encode(x) for rows in (mask, torch.tensor(mask > 0))]
    assert (fits[0] == fits[1]).all()
    with pytest.raises(InputError, match="row numbers from 0"):
        fit_tokenizer(x, SMALL, rows=~mask)
    with pytest.raises(InputError, match="masked array"):
        fit_tokenizer(np.ma.masked_less(x, 0), SMALL)
