from math import comb

import numpy as np
import pytest
from scipy.stats import chisquare

from shapband.estimators.strata import Strata, StratifiedSample, masks_of, next_strata, populations, with_complements


def even_sample(n, paired, seed=0, **options):
    strata = Strata(n, np.random.default_rng(seed), paired=paired)
    return StratifiedSample(strata, np.ones(len(strata.counts)), **options)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("n", [2, 3, 4, 7, 12])
def test_an_enumeration_holds_every_coalition_once(n, paired):
    sample = even_sample(n, paired)
    masks = np.concatenate(
        [sample.take_masks(5), sample.take_masks(300), sample.take_masks(10**6), sample.take_masks(1)]
    )
    masks = with_complements(masks) if paired else masks
    assert sorted(masks @ 2 ** np.arange(n)) == list(range(1, 2**n - 1))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("n", [7, 8])
def test_excluded_units_are_never_drawn(n, paired):
    given = even_sample(n, paired, seed=1).take(40)
    sample = even_sample(n, paired)
    sample.strata.exclude(given)
    masks = np.concatenate([masks_of(given, n), sample.take_masks(10**6)])
    masks = with_complements(masks) if paired else masks
    assert sorted(masks @ 2 ** np.arange(n)) == list(range(1, 2**n - 1))


@pytest.mark.parametrize("n", [64, 65, 66, 67, 68, 2000])
def test_wide_games_get_distinct_coalitions_of_the_sizes_asked(n):
    strata = Strata(n, np.random.default_rng(0), paired=False)
    assert strata.populations.tolist() == [min(comb(n, s), 2**62) for s in range(1, n)]
    asked = np.r_[np.tile(np.arange(n - 1), 2), np.zeros(n - 2, int)]
    masks = masks_of(np.concatenate([strata.draw(part) for part in np.array_split(asked, 3)]), n)
    assert (masks.sum(axis=1) == asked + 1).all()
    assert len(np.unique(np.packbits(masks, axis=1), axis=0)) == len(asked)


def test_a_later_draw_is_uniform_within_its_size():
    rng, codes = np.random.default_rng(0), []
    for _ in range(1500):
        strata = Strata(6, rng, paired=False)
        strata.draw(np.full(9, 3))
        codes.append(strata.draw(np.array([3]))[0, 1])
    _, counts = np.unique(codes, return_counts=True)
    assert len(counts) == comb(6, 4)
    assert chisquare(counts).pvalue > 0.001


def test_players_are_equally_likely_in_countless_strata():
    masks = masks_of(Strata(200, np.random.default_rng(0), paired=True).draw(np.full(5000, 29)), 200)
    assert chisquare(masks.sum(axis=0)).pvalue > 0.001


def test_the_sequence_does_not_depend_on_how_it_is_taken():
    pieces = even_sample(80, True)
    assert (
        np.concatenate([pieces.take_masks(k) for k in (1, 700, 3, 296)]) == even_sample(80, True).take_masks(1000)
    ).all()


def test_every_prefix_is_close_to_its_shares():
    shares, held = np.array([5.0, 1, 0.2, 2]), np.full(4, 10**6)
    turns = next_strata(shares, held, np.zeros(4, int), 500)
    counts = np.cumsum(np.eye(4)[turns], axis=0)
    assert np.abs(counts - np.arange(1, 501)[:, None] * shares / shares.sum()).max() < 1.5
    assert (next_strata(shares, held, counts[99].astype(int), 400) == turns[100:]).all()


def test_the_floor_comes_first_and_respects_populations():
    turns = next_strata(np.array([100.0, 1, 1]), np.array([50, 2, 50]), np.zeros(3, int), 9, floor=3)
    assert np.bincount(turns[:8]).tolist() == [3, 2, 3]


@pytest.mark.parametrize(("n", "coalitions", "pairs"), [(5, 16, [4, 3]), (16, 402, [16, 40, 34, 29, 25, 23, 22, 11])])
def test_wallenius_turns_match_the_rounded_means(n, coalitions, pairs):
    held, size = populations(n, True), np.arange(1, n // 2 + 1)
    shares = held / np.array([comb(n, s) for s in size]) / (size * (n - size))
    turns = next_strata(shares, held, np.zeros_like(held), coalitions // 2 - 1, floor=2, wallenius=True)
    assert np.bincount(turns).tolist() == pairs
