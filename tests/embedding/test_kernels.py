"""Each kernel beside a plain version of it."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import expit

from dasktrain.embedding import cooccurrence, negatives, replicas, token_blocks
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.embedding.replicas import QuantizedTable, Update
from dasktrain.embedding.token_blocks import BLOCK_TOKENS, OVERLAP_TOKENS, TokenBatch

N_WORDS = 30
ALL = np.full(N_WORDS, 2**32 - 1, np.uint32)
SAME = np.arange(N_WORDS, dtype=np.int32)


def stream(n_tokens, breaks=0.15, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.integers(N_WORDS, size=n_tokens, dtype=np.int32)
    starts = (rng.random(n_tokens) < breaks) | (np.arange(n_tokens) == 0)
    return np.where(starts, ~words, words)


def sentences(tokens):
    words = np.where(tokens < 0, ~tokens, tokens)
    return [part.tolist() for part in np.split(words, np.flatnonzero(tokens < 0)[1:])]


def neighbours(tokens, centre_words, window):
    """Each centre_words token's word, with its neighbours and their distances."""
    return [
        (word, [(s[j], j - i) for j in range(len(s)) if 0 < abs(j - i) <= window])
        for s in sentences(tokens)
        for i, word in enumerate(s)
        if word in centre_words
    ]


def read(tokens, keep=ALL, cut=None):
    """Read every block, from one part or from two that meet at block ``cut``."""
    numbers = np.arange(-(-len(tokens) // BLOCK_TOKENS))
    selections = [(tokens.copy, 0, numbers)]
    if cut:
        first, second = tokens[: cut * BLOCK_TOKENS + OVERLAP_TOKENS], tokens[cut * BLOCK_TOKENS :]
        selections = [(first.copy, 0, numbers[:cut]), (second.copy, cut, numbers[cut:])]
    return token_blocks.read_blocks(selections, numbers, SAME, keep, 7)


@pytest.mark.parametrize(
    "extra", [1, OVERLAP_TOKENS - 1, OVERLAP_TOKENS, OVERLAP_TOKENS + 1, BLOCK_TOKENS]
)
@pytest.mark.parametrize("breaks", [0, 0.0005, 0.3])
def test_blocks_hold_every_token_once_wherever_the_parts_meet(extra, breaks):
    tokens = stream(2 * BLOCK_TOKENS + extra, breaks)
    whole = read(tokens)
    np.testing.assert_array_equal(*(np.concatenate(sentences(t)) for t in (whole.tokens, tokens)))
    if breaks > 0.1:
        np.testing.assert_array_equal(whole.tokens, tokens)
    for keep in (ALL, ALL // 2):
        for cut in (1, 2):
            np.testing.assert_array_equal(read(tokens, keep, cut).tokens, read(tokens, keep).tokens)


def test_subsampling_keeps_its_share_and_the_ends_of_sentences():
    tokens = np.tile(np.array([~0, 1, 2, ~3, 4, 5], np.int32), 5000)
    keep = ALL.copy()
    keep[[0, 3]] = [0, 2**30]
    found = Counter(map(tuple, sentences(read(tokens, keep).tokens)))
    assert found.keys() == {(1, 2), (3, 4, 5), (4, 5)}
    assert found[3, 4, 5] == pytest.approx(1250, abs=120)  # four standard deviations


def test_encoding_drops_rare_words_and_keeps_the_breaks():
    codes, ranks = np.array([0, 1, 1, 2, 0, 1], np.int32), np.array([5, -1, 6], np.int32)
    tokens, ended = token_blocks.encode(codes, np.array([1, 2, 2, 5, 6]), ranks)
    assert (tokens.tolist(), ended) == ([5, ~6, 5], True)


@pytest.mark.parametrize("window", [1, 3, 50])
def test_splitting_in_one_or_two_stages_keeps_the_windows(window):
    batch, pairs = read(stream(9000)), (SAME // 2).clip(0, 3).astype(np.uint16)
    expected = [neighbours(batch.tokens, {2 * i, 2 * i + 1}, window) for i in range(3)]
    subset = token_blocks.split_batch(batch, (SAME >= 8).astype(np.uint16), 1, window)[0]
    for source in (batch, subset):
        for i, part in enumerate(token_blocks.split_batch(source, pairs, 3, window)):
            assert part.ends[-1] == len(part.tokens) < len(batch.tokens)
            assert neighbours(part.tokens, {2 * i, 2 * i + 1}, window) == expected[i]


def test_blocks_are_merged_in_order_of_position():
    first = TokenBatch(np.array([-1, 1, -3], np.int32), np.array([2, 2, 3]), np.array([3, 1, 0]))
    second = TokenBatch(np.array([-5, 5], np.int32), np.array([2]), np.array([2]))
    merged = token_blocks.merge_batches([first, second])
    assert (merged.tokens.tolist(), merged.ends.tolist()) == ([-3, -5, 5, -1, 1], [1, 1, 3, 5])
    assert merged.slice_blocks(1, 3).tokens.tolist() == [-5, 5]


def test_windows_shrink_evenly_and_become_pairs_by_group():
    tokens, partition = stream(6000, 0.01), VocabularyPartition.balance(np.ones(N_WORDS), 3)
    windows = token_blocks.draw_windows(tokens, token_blocks.find_centres(tokens, 10, 20), 4, 1)
    words = np.where(tokens < 0, ~tokens, tokens)
    spans = np.maximum(windows[:, 0] - windows[:, 1], windows[:, 2] - 1 - windows[:, 0])
    np.testing.assert_allclose(np.bincount(spans)[1:] / len(spans), [0.25] * 4, atol=0.04)
    assert not any((tokens[start + 1 : stop] < 0).any() for _, start, stop in windows)
    pairs, edges = token_blocks.make_pairs(tokens, windows, partition.groups, partition.starts, 10)
    every = [(words[i], words[c]) for c, a, b in windows for i in range(a, b) if i != c]
    for g in range(3):
        expected = [[a - 10 * g, b - 10] for a, b in every if a // 10 == g]
        assert pairs[edges[g] : edges[g + 1]].tolist() == expected


def test_groups_have_even_work():
    work = np.minimum(1 / np.arange(1, 5001), 0.05)
    partition = VocabularyPartition.balance(work, 32)
    assert sorted(partition.slots) == list(range(5000))
    loads = np.zeros(32)
    for group, word_work in zip(partition.groups[partition.slots], work, strict=True):
        assert group == loads.argmin()
        loads[group] += word_work
    assert partition.compute_max_fraction(work) < 1.01 / 32


@pytest.mark.parametrize("n", [1, 2, 1000])
def test_the_alias_table_gives_each_word_its_chance(n):
    weights = np.random.default_rng(0).pareto(1, n) + 0.01
    table = negatives.alias_table(weights)
    own = table[:, 0] / 2**32
    chances = (own + np.bincount(table[:, 1], 1 - own, n)) / n
    np.testing.assert_allclose(chances, weights / weights.sum(), atol=1e-9)


def tables(width=32):
    return np.random.default_rng(0).normal(0, 0.3, (2, N_WORDS, width)).astype(np.float32)


def plain_word2vec(inputs, outputs, examples, negative, tile, rates):
    """Examples are context words and a centre. Their one negative is always the same word."""
    loss = 0.0
    for start in range(0, len(examples), tile):
        rate, x0, y0 = np.interp(start, [0, len(examples)], rates), inputs.copy(), outputs.copy()
        for context, centre in examples[start : start + tile]:
            x = x0[context].mean(axis=0)
            for word, label in [(centre, 1), (negative, 0)]:
                step = rate * (label - expit(x @ y0[word]))
                loss -= np.log(expit((2 * label - 1) * x @ y0[word]))
                outputs[word] += step * x
                np.add.at(inputs, context, step * y0[word])
    return loss


@pytest.mark.parametrize("n_examples", [0, 1, 42])
@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
def test_word2vec_steps(algorithm, n_examples):
    (inputs, outputs), expected, tokens = tables(), tables(), stream(200)
    windows = token_blocks.draw_windows(
        tokens, token_blocks.find_centres(tokens, 0, N_WORDS), 3, 0
    )[:n_examples]
    words = np.where(tokens < 0, ~tokens, tokens)
    examples = [([*words[a:c], *words[c + 1 : b]], words[c]) for c, a, b in windows]
    noise = np.tile(np.array([0, 9], np.uint32), (N_WORDS, 1))
    # With one row drawn three times, each of its steps would see the last; once is exact.
    how = (noise, 1, (0.1, 0.05), 3)
    if algorithm == "skipgram":
        examples = [(context[:1], centre) for context, centre in examples]
        pairs = np.array([(c[0], centre) for c, centre in examples], np.int32).reshape(-1, 2)
        loss = negatives.skipgram(inputs, outputs, pairs, *how)
    else:
        loss = negatives.cbow(inputs, outputs, tokens, windows, 0, *how)
    # The sigmoid comes from a table whose steps are 1/64 wide.
    tile = negatives.TILE if algorithm == "skipgram" else 1
    assert loss == pytest.approx(plain_word2vec(*expected, examples, 9, tile, how[2]), rel=0.01)
    np.testing.assert_allclose([inputs, outputs], expected, atol=0.005)
    assert bool(n_examples) == (np.abs(inputs - tables()[0]).max() > 0.02)


@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
def test_negatives_follow_the_noise(algorithm):
    weights = np.arange(1.0, N_WORDS + 1)
    inputs, outputs = np.zeros((2, N_WORDS + 1, 16), np.float32)
    inputs[:, 0] = 1
    how = (negatives.alias_table(weights), 5, (1e-9, 1e-9), 0)
    if algorithm == "skipgram":
        negatives.skipgram(inputs, outputs, np.full((400_000, 2), N_WORDS, np.int32), *how)
    else:
        windows = np.tile(np.array([0, 0, 2], np.int32), (400_000, 1))
        negatives.cbow(inputs, outputs, np.full(2, N_WORDS, np.int32), windows, 0, *how)
    pushes = outputs[:N_WORDS, 0]
    np.testing.assert_allclose(pushes / pushes.sum(), weights / weights.sum(), atol=0.002)
    assert pushes.sum() == pytest.approx(-5 * outputs[N_WORDS, 0], rel=0.02)


def make_update(table, rows, deltas, shard_count):
    rows = np.array(rows, np.int32)
    update = Update.allocate(rows, table.values.shape[1])
    update.store_difference(table.take_rows(rows) + np.float32(deltas), table, shard_count)
    return update


def test_merging_sums_orthogonal_updates_and_damps_equal_ones():
    blocks = np.ones((2, 3, 16), np.float32)
    table = QuantizedTable.from_floats(blocks[0])
    updates = [make_update(table, [0, 2], [0.5 * np.eye(16)[i], [0.25] * 16], 4) for i in range(4)]
    replicas.apply_updates(blocks[0], slice(0, 3), updates, 4)
    expected = [[1.5] * 4 + [1] * 12, [1] * 16, [1 + 1.5 * 0.25] * 16]
    np.testing.assert_allclose(blocks[0], expected, rtol=1e-6)
    buffer = Update(*map(np.concatenate, zip(*(vars(u).values() for u in updates), strict=True)))
    segments = np.array([[0, 2], [2, 4], [4, 6], [6, 8]])
    sums = [replicas.sum_segments(buffer, part, slice(0, 3)) for part in np.split(segments, [1])]
    replicas.apply_updates(blocks[1], slice(0, 3), sums, 4)
    np.testing.assert_array_equal(blocks[1], blocks[0])


def test_rows_and_updates_keep_their_precision_at_any_scale():
    block = tables()[0, :4] * np.float32([[0], [1e-3], [1], [10]])
    table = QuantizedTable.from_floats(block)
    error = np.abs(table.take_rows(np.arange(4, dtype=np.int32)) - block).max(axis=1)
    assert (error <= np.linalg.norm(block, axis=1) * 2**-15).all()
    deltas, merged = block[::-1], np.zeros_like(block)
    replicas.apply_updates(merged, slice(0, 4), [make_update(table, range(4), deltas, 1)], 1)
    # The absolute term is float32's rounding of the replica.
    assert (
        np.abs(merged - deltas).max(axis=1) <= np.linalg.norm(deltas, axis=1) * 2**-14 + 1e-6
    ).all()


def test_an_update_is_clipped_so_that_sums_cannot_overflow():
    block = np.zeros((2, 16), np.float32)
    update = make_update(QuantizedTable.from_floats(block), [0, 1], [[1e6], [np.nan]], 1024)
    replicas.apply_updates(block, slice(0, 2), [update] * 1024, 1024)
    np.testing.assert_allclose(block, [[1.5 * 64 / 4] * 16, [0] * 16], rtol=1e-3)


def test_a_replica_has_only_the_centres_and_the_words_in_their_windows():
    tokens, windows = np.array([~7, 2, 9, ~5, 3], np.int32), np.array([[1, 0, 3]], np.int32)
    rows, words = replicas.compact_tokens(tokens, windows, slice(1, 3), N_WORDS)
    assert (rows.tolist(), rows[words[:3]].tolist()) == ([1, 2, 7, 9], [7, 2, 9])


def count(tokens):
    centres = token_blocks.find_centres(tokens, 10, 20)
    return cooccurrence.count(tokens, centres, slice(10, 20), N_WORDS, 4)


def test_cooccurrences_add_up_and_become_entries():
    texts, expected = [stream(300, seed=seed) for seed in range(3)], Counter()
    for tokens in texts:
        for word, others in neighbours(tokens, range(12, 17), 4):
            for other, distance in others:
                expected[word - 10, other] += 1 / abs(distance)
    counts = cooccurrence.add([count(tokens).rows(2, 7) for tokens in texts], N_WORDS)
    partition = VocabularyPartition.balance(np.ones(N_WORDS), 3)
    entries, edges = cooccurrence.to_entries(
        counts, 2, partition.groups, partition.starts, (3.0, 0.75)
    )
    contexts = entries["context"] + 10 * np.repeat(range(3), np.diff(edges))
    keys = list(zip(entries["centre"].tolist(), contexts.tolist(), strict=True))
    assert sorted(keys) == sorted(expected)
    values = np.array([expected[key] for key in keys])
    np.testing.assert_allclose(entries["target"], np.log(values), atol=1e-6)
    np.testing.assert_allclose(entries["weight"], np.minimum(1, values / 3) ** 0.75, rtol=1e-6)
    assert (np.diff(entries["centre"][: edges[1]]) < 0).any()


def test_glove_steps():
    rng, found = np.random.default_rng(0), tables(48)
    found[:, :, 32:] = 0
    vectors, biases = found[:, :, :32].astype(float), np.zeros((2, N_WORDS))
    vector_sums, bias_sums, loss = np.ones((2, N_WORDS)), np.ones((2, N_WORDS)), 0.0
    rows = [(*rng.integers(N_WORDS, size=2), rng.normal(2), rng.random()) for _ in range(200)]
    for centre, context, target, weight in rows:
        both = ([0, 1], [centre, context])
        others = vectors[both][::-1]
        error = others[0] @ others[1] + biases[both].sum() - target
        loss += weight * error**2 / 2
        steps = 0.1 * weight * error * others
        vector_sums[both] += (steps**2).mean(axis=1)
        bias_sums[both] += (weight * error) ** 2
        vectors[both] -= steps / np.sqrt(vector_sums[both])[:, None]
        biases[both] -= weight * error / np.sqrt(bias_sums[both])
    entries = np.array(rows, cooccurrence.ENTRY)
    assert cooccurrence.descend(*found, entries, 32, 0.1) == pytest.approx(loss, rel=1e-4)
    np.testing.assert_allclose(found[:, :, :32], vectors, atol=1e-4)  # float32 against float64
    np.testing.assert_allclose(found[:, :, cooccurrence.BIAS], biases, atol=1e-4)
