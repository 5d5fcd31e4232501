import numpy as np
import pytest

from counterprobe import InputError
from counterprobe.codes.data.reading import as_sequences
from counterprobe.codes.data.sequences import rows_of
from counterprobe.codes.method.splits import leaks, make_split
from tests.codes import generated


def split_of(texts, names=None, kind="auto", folds=1, seed=0):
    sequences = as_sequences(texts, "auto", names)
    return make_split(sequences, rows_of(sequences), kind, folds, seed), rows_of(sequences)


def test_folds_rotate_whole_families(corpus):
    texts, names = corpus
    one, four = (split_of(texts, names, folds=folds)[0] for folds in (1, 4))
    assert np.bincount(four.fold).tolist() == [len(texts) / 4] * 4
    assert len(set(zip(names, four.fold, strict=True))) == len(set(names))
    assert ((one.fold == 0) == (four.fold == 0)).all()
    assert (split_of(texts, names, seed=1)[0].fold != one.fold).any()


def test_the_order_of_the_file_does_not_move_a_family(corpus):
    texts, names = corpus
    assert (
        split_of(texts[::-1], names[::-1])[0].fold[::-1] == split_of(texts, names)[0].fold
    ).all()


@pytest.mark.parametrize("letters", ["ACGU", "ACDEFGHIKLMNPQRSTVWY"])
def test_similarity_finds_the_families(letters):
    texts, names = generated.families(length=200, letters=letters)
    split, rows = split_of(texts)
    assert split.kind == "similarity"
    assert len(set(zip(names, split.group, strict=True))) == len(split.names) == len(set(names))
    assert not leaks(rows, split).any()


@pytest.mark.parametrize("letters", ["ACGU", "ACDEFGHIKLMNPQRSTVWY"])
def test_leakage_is_a_shared_20_mer(letters):
    texts, names = generated.families(members=2, length=28, letters=letters)
    split, rows = split_of(texts, names, "random", folds=2)
    windows = [{text[i : i + 20] for i in range(len(text) - 19)} for text in texts]
    expected = [
        fold >= 0
        and any(own & other for other, f in zip(windows, split.fold, strict=True) if f != fold)
        for own, fold in zip(windows, split.fold, strict=True)
    ]
    assert leaks(rows, split).tolist() == expected
    assert 0 < sum(expected) < (split.fold >= 0).sum()


def test_too_few_groups_and_missing_families_are_refused(corpus):
    texts, names = corpus
    with pytest.raises(InputError, match="too few families: 3"):
        split_of(texts[:9], names[:9])
    with pytest.raises(InputError, match="too few clusters: 1"):
        split_of(["ACGUACGU"] * 30)
    with pytest.raises(InputError, match="item 0: the record has no family"):
        split_of(texts, [None, *names[1:]])


def test_an_adapter_in_every_family_joins_none_and_shared_genes_do(corpus):
    texts, names = corpus
    adapter = generated.families(count=1, members=1, length=30, seed=1)[0][0]
    assert len(split_of([adapter + "N" + text for text in texts], names)[0].names) == 32
    with pytest.raises(InputError, match="too few families: 3"):
        split_of(generated.families(count=3, members=12, length=200)[0], range(36))
