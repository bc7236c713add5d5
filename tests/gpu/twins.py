"""Checks of each GPU kernel against its CPU twin, on a few values. They need a claimed GPU."""

import numpy as np

from dasktrain import losses
from dasktrain._lanes import copy_table
from dasktrain.embedding import (
    cooccurrence,
    gpu_cooccurrence,
    gpu_negatives,
    gpu_token_blocks,
    negatives,
    token_blocks,
)
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.gpu import losses as gpu_losses
from dasktrain.gpu.matrix import put_matrix
from dasktrain.gpu.memory import fetch, put
from dasktrain.matrix import Matrix
from dasktrain.recommend import blocks, gpu_solving, solving, training
from dasktrain.recommend.solving import Factors, Problem

close = np.testing.assert_allclose
equal = np.testing.assert_array_equal


def products(dtype, n_outputs):
    """The first row and column are long, and the last ones are empty."""
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(9, 11)) * (rng.random((9, 11)) < 0.2)).astype(dtype)
    values[0], values[:, 0] = 0.1, 0.3
    values[-1] = values[:, -1] = 0
    rows, weight = np.array([0, 3, 8]), rng.random(9)
    right, left = rng.normal(size=(11, n_outputs)), rng.normal(size=(9, n_outputs))
    for X in (Matrix.from_dense(values).to_sparse(), Matrix.from_dense(values)):
        there = put_matrix(X)
        close(fetch(there.dot(put(right))), X.dot(right), atol=1e-14)
        if n_outputs > 1:
            continue
        close(fetch(there.transpose_dot(put(left))), X.transpose_dot(left), atol=1e-14)
        close(fetch(there.sums_of_squares(put(weight))), X.sums_of_squares(weight))
        (batch, used), (twin, its_used) = there.take(put(rows)), X[rows].compact()
        equal(used, its_used)
        equal(there.used_columns(put(rows)), its_used)
        close(fetch(batch.dot(put(right[used]))), twin.dot(right[used]), atol=1e-14)


def every_loss():
    rng, two, three = np.random.default_rng(0), np.array([0.5, 2.0]), np.array([0.5, 2.0, 3.0])
    margins = [losses.Logistic(), losses.Hinge(), losses.SquaredHinge(), losses.HuberMargin(0.7)]
    cases = [(loss, 1, 4) for loss in (losses.Huber(), losses.Huber(0.7), losses.Poisson())]
    cases += [(losses.OneVsRest(margin, two), 1, 2) for margin in margins]
    cases += [(losses.OneVsRest(margin, three), 3, 3) for margin in margins]
    for loss, n_outputs, n_targets in [*cases, (losses.Softmax(three), 3, 3)]:
        raw, weight = 2 * rng.normal(size=(12, n_outputs)), np.append(rng.random(11), 0)
        raw[:2, 0], target = (1000, -1000), np.arange(12) % n_targets
        there = (put(raw), put(target, np.float64), put(weight))
        (value, slope), twin = gpu_losses.evaluate(loss, *there), loss(raw, target, weight)
        close(value, twin[0], rtol=1e-12)
        close(fetch(slope), twin[1], rtol=1e-12, atol=1e-15)
        found, twin = gpu_losses.curvature(loss, *there), loss.curvature(raw, target, weight)
        close(fetch(found.diagonal), twin.diagonal, rtol=1e-12, atol=1e-15)
        if twin.coupling is not None:
            close(fetch(found.coupling), twin.coupling, rtol=1e-12, atol=1e-15)


def als(implicit):
    rng = np.random.default_rng(0)
    rows, columns = np.array([0] * 6 + [1, 3, 3]), rng.permutation(12)[:9]
    entries = blocks.make_entries(rows, columns, rng.normal(size=9))
    block = blocks.build([entries], range(4), 12, True)
    own, others = Factors.random(range(4), 3, 0.3, 1), Factors.random(range(12), 3, 0.5, 2)
    if not implicit:
        own.biases[:], others.biases[:] = rng.normal(size=4), rng.normal(size=12)
    needed = Factors(others.table[block.used], others.biases[block.used])
    gram, problem = others.gram() if implicit else None, Problem(3, implicit, 0.7, 2.0, 2)
    there = gpu_solving.join_blocks(12, [gpu_solving.put_block(block)])
    new, sums = gpu_solving.half_step(there, others, own, gram, problem)
    twin, loss = solving.solve(block, own, Factors.concatenate([needed]), gram, problem)
    close(new.table, twin.table, atol=1e-5)
    close(new.biases, twin.biases, atol=1e-5)
    close(sums[:2], (loss, twin.penalty(problem)), rtol=1e-4)
    if implicit:
        close(sums[2], twin.gram(), atol=1e-5)
    expected = training._sum_losses(block, needed, own, implicit)
    close(gpu_solving.sum_losses(there, others, own, implicit), expected, rtol=1e-5)


PARTITION = VocabularyPartition.balance(np.arange(10.0, 0, -1), 2)
KEEP = np.linspace(0.3 * 2**32, 2**32 - 1, 10).astype(np.uint32)


def _text(n_tokens, keep=KEEP):
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, size=n_tokens, dtype=np.int32) ^ -(rng.random(n_tokens) < 0.2).astype(
        "i4"
    )
    return tokens, gpu_token_blocks.join_parts([n_tokens], PARTITION.slots, keep, [put(tokens)])


def _windows(n_tokens):
    tokens, span = _text(n_tokens)[0], PARTITION.get_slots(1)
    tokens[0] = min(tokens[0], ~tokens[0])
    return tokens, token_blocks.draw_windows(
        tokens, token_blocks.find_centres(tokens, span.start, span.stop), 3, 7
    )


def text():
    tokens, there = _text(token_blocks.BLOCK_TOKENS + 40)
    order = np.array([1, 0])
    twin = token_blocks.read_blocks(
        [(tokens.copy, 0, order)], np.arange(2), PARTITION.slots, KEEP, 5
    ).tokens
    equal(fetch(there.read(order, 5)), twin)
    tokens, windows = _windows(60)
    equal(fetch(gpu_token_blocks.draw_windows(put(tokens), PARTITION.get_slots(1), 3, 7)), windows)
    first = PARTITION.get_slots(1).start
    pairs, edges = token_blocks.make_pairs(
        tokens, windows, PARTITION.groups, PARTITION.starts, first
    )
    for group in range(2):
        found = gpu_token_blocks.make_pairs(
            put(tokens), put(windows), first, PARTITION.get_slots(group)
        )[0]
        equal(fetch(found), pairs[edges[group] : edges[group + 1]])


def _tables(*shapes):
    rng = np.random.default_rng(0)
    return [copy_table(0.3 * rng.normal(size=shape).astype(np.float32)) for shape in shapes]


def _same_steps(found, twin, start):
    for table, other, before in zip(found, twin, start, strict=False):
        assert np.abs(other - before).max() > 0.01
        close(table, other, atol=1e-5)
    close(found[2], twin[2], rtol=1e-5)


def skipgram():
    """The last tile is short, and tiles repeat rows."""
    pairs, start = (
        np.random.default_rng(0).integers(5, size=(6, 2), dtype=np.int32),
        _tables((5, 16), (5, 16)),
    )
    how, twin = (
        (negatives.alias_table(np.arange(1.0, 6)), 2, (0.2, 0.1), 3),
        list(map(copy_table, start)),
    )
    twin.append(negatives.skipgram(*twin, pairs, *how))
    _same_steps(gpu_negatives.skipgram(*start, put(pairs), *how, 0.5), twin, start)


def cbow():
    (tokens, windows), start = _windows(12), _tables((10, 16), (5, 16))
    assert len(windows) > 2
    how = (PARTITION.get_slots(1).start, negatives.alias_table(np.arange(1.0, 6)), 2, (0.2, 0.1), 3)
    twin = list(map(copy_table, start))
    twin.append(negatives.cbow(*twin, tokens, windows, *how))
    _same_steps(gpu_negatives.cbow(*start, put(tokens), put(windows), *how, 0.5), twin, start)


def glove_counts():
    keep, span, whole = np.full(10, 2**32 - 1, np.uint32), PARTITION.get_slots(1), np.arange(1)
    tokens, there = _text(24, keep)
    tokens = token_blocks.read_blocks(
        [(tokens.copy, 0, whole)], whole, PARTITION.slots, keep, 0
    ).tokens
    counts = cooccurrence.count(
        tokens, token_blocks.find_centres(tokens, span.start, span.stop), span, 10, 2
    )
    twice = cooccurrence.add([counts, counts], 10)
    entries, edges = cooccurrence.to_entries(
        twice, 3, PARTITION.groups, PARTITION.starts, (2.5, 0.75)
    )
    counted = gpu_cooccurrence.count(there, [whole, whole], span, 2)
    band = gpu_cooccurrence.to_band(*counted, 3, PARTITION, (2.5, 0.75))
    equal(band.edges, edges)
    found = np.hstack([fetch(band.words), fetch(band.values)])
    for own in map(slice, edges[:-1], edges[1:]):
        assert own.stop > own.start
        close(sorted(found[own].tolist()), sorted(entries[own].tolist()), atol=1e-6)


def glove_steps():
    entries = np.array([(0, 1, 2.0, 1.0), (2, 1, -1.0, 0.5), (0, 0, 1.0, 1.0)], cooccurrence.ENTRY)
    start = [np.abs(table) for table in _tables((3, 32), (3, 32))]
    twin, found = list(map(copy_table, start)), list(map(put, start))
    twin.append(cooccurrence.descend(*twin, entries, 13, 0.1))
    words, values = (entries.view(kind).reshape(-1, 4) for kind in (np.int32, np.float32))
    band = gpu_cooccurrence.Band(put(words[:, :2]), put(values[:, 2:]), np.array([0, 3]))
    loss = gpu_cooccurrence.descend(*found, band, slice(0, 3), 13, 0.1)
    _same_steps([*map(fetch, found), loss], twin, start)


CHECKS = {
    "products of float32": lambda: products(np.float32, 1),
    "products of float64": lambda: products(np.float64, 2),
    "products with many outputs": lambda: products(np.float32, 17),
    "explicit ALS": lambda: als(False),
    "implicit ALS": lambda: als(True),
    **{f.__name__: f for f in (every_loss, text, skipgram, cbow, glove_counts, glove_steps)},
}
