import itertools
from collections import Counter

import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from sklearn.exceptions import ConvergenceWarning

import dasktrain as dt
from dasktrain.graph import blocks, messages
from tests.graph.graphs import EDGES, assert_as_networkx, assert_values, make, twin


@pytest.fixture(
    params=[(True, 1, False), (True, 5, True), (False, 3, False), (False, 4, True)], ids=str
)
def graphs(request, monkeypatch):
    """Ours and NetworkX's: directed or not, on some shards, with hubs or without."""
    directed, n_shards, hubs = request.param
    monkeypatch.setattr(blocks, "_HUB_EDGES", 0 if hubs else 1000)
    monkeypatch.setattr(messages, "_BATCH_EDGES", 17)
    with make(directed=directed, n_shards=n_shards) as graph:
        yield graph, twin(directed=directed)


def test_networkxs_answers(graphs):
    graph, other = graphs
    assert_as_networkx(graph, other, 3)
    odds = {3: 2, 70: 1, 99: 0.5}
    ranks = dt.pagerank(graph, 0.6, personalization=odds, weighted=False)
    assert_values(ranks, nx.pagerank(other, 0.6, odds, tol=1e-14, weight=None), atol=1e-8)
    hops = nx.multi_source_dijkstra_path_length(other, {3, 70}, weight=lambda *_: 1)
    assert_values(dt.shortest_paths(graph, [3, 70], weighted=False), hops, np.inf)
    matrix = nx.to_scipy_sparse_array(other, graph.vertices)
    np.testing.assert_allclose(graph.degrees("in", weighted=True), matrix.sum(axis=0))


def arcs(graph, direction):
    along = list(EDGES.itertuples(index=False))
    against = [(t, s, w) for s, t, w in along if graph.directed or s != t]
    both = along + against
    return {"along": along, "against": against, "both": both}[
        direction if graph.directed else "both"
    ]


def least_mode(values):
    return min(Counter(values).items(), key=lambda pair: (-pair[1], pair[0]))[0]


def plain_pregel(graph, state, message, update, combine, direction, active, n_rounds, default=None):
    state, combine = dict(state), {"sum": sum, "min": min, "max": max, "mode": least_mode}[combine]
    for _ in range(n_rounds):
        inboxes = {vertex: [] for vertex in state}
        for sender, receiver, weight in arcs(graph, direction):
            inboxes[receiver] += [message(state[sender], weight)] * (sender in active)
        got = {v: combine(own) if own else default for v, own in inboxes.items()}
        new = {v: update(state[v], own) for v, own in got.items() if own is not None}
        active, state = {v for v in new if new[v] != state[v]}, state | new
    return state


_TWINS = {"copy": lambda s, w: s, "times_weight": np.multiply, "plus_weight": np.add}


@pytest.mark.parametrize("combine", ["sum", "min", "max", "mode"])
def test_pregel_beside_a_plain_one(graphs, combine):
    graph, _ = graphs
    state = pd.Series(graph.vertices % 7, graph.vertices)[::-1]
    update = lambda old, message: (old + message) % 5  # noqa: E731
    for direction, (name, function) in itertools.product(
        ["along", "against", "both"], _TWINS.items()
    ):
        active = graph.vertices[:: 1 + (name != "copy")]
        default = 1 if name == "plus_weight" else None
        expected = plain_pregel(
            graph, state, function, update, combine, direction, active, 2, default
        )
        for message in (name, function):
            how = {"direction": direction, "active": active, "default": default, "max_iter": 2}
            assert_values(dt.pregel(graph, state, message, update, combine, **how), expected)


def test_label_propagation_beside_a_plain_one(graphs):
    graph, _ = graphs
    labels = dict(zip(graph.vertices, graph.vertices, strict=True))
    for _ in range(4):
        labels = plain_pregel(
            graph, labels, _TWINS["copy"], lambda _, m: m, "mode", "both", labels, 1
        )
    assert dt.label_propagation(graph, 4).to_dict() == labels


def test_pregel_with_rows_of_state_and_chosen_activity():
    edges = pd.DataFrame({"source": [0, 1, 2, 2], "target": [1, 2, 0, 1]})
    with make(edges, vertices=None) as graph:
        first = pd.DataFrame({"rank": 1 / 3, "out": graph.degrees()})

        def update(state, total):
            state[:, 0] = 0.05 + 0.85 * total
            return state, True

        found = dt.pregel(
            graph, first, lambda s, _: s[:, 0] / s[:, 1], update, default=0, max_iter=9
        )
        assert graph.report_.rounds["active"].tolist() == [3] * 9
        np.testing.assert_allclose(found["rank"], dt.pagerank(graph, max_iter=9, tol=None))
        assert dt.pregel(graph, np.eye(3), "copy", np.maximum, "max").to_numpy().all()
        assert dt.pregel(graph, 1, "copy", np.add, active=[]).tolist() == [1, 1, 1]


def test_flags_stay_flags():
    with dt.Graph.from_edges([0, 1, 3], [1, 2, 2]) as graph:
        first = graph.vertices == 1
        reached = dt.pregel(graph, first, "copy", lambda old, got: old | got, "max", active=first)
        assert reached[reached].index.tolist() == [1, 2]


def test_a_graph_with_no_edges():
    with dt.Graph.from_sparse(scipy.sparse.csr_array((4, 4))) as graph:
        assert (graph.n_edges, dt.pagerank(graph).tolist()) == (0, [0.25] * 4)
        assert dt.connected_components(graph).tolist() == [0, 1, 2, 3]


def test_a_long_path_and_a_star():
    order = np.random.default_rng(0).permutation(500)
    with dt.Graph.from_edges(order[:-1], order[1:]) as graph:
        assert not dt.connected_components(graph).any()
    with dt.Graph.from_edges(np.arange(100_000), np.zeros(100_000, int), n_shards=4) as graph:
        assert dt.pagerank(graph)[0] == pytest.approx(0.85, abs=1e-4)
        with graph._resident.open() as scope:
            counts = [
                len(block.sources) for block in scope.gather(graph._resident.get(scope).blocks)
            ]
        assert max(counts) < 1.01 * min(counts)


@pytest.mark.parametrize("directed", [False, True])
def test_components_of_a_grid_take_few_rounds(directed):
    grid = np.arange(100 * 100).reshape(100, 100)
    sources = np.append(grid[:, 1:], grid[:-1])
    targets = np.append(grid[:, :-1], grid[1:])
    with dt.Graph.from_edges(sources, targets, directed=directed, n_shards=2) as graph:
        assert not dt.connected_components(graph).any()
        assert len(graph.report_.rounds) <= 5


def test_negative_lengths():
    height = lambda ids: (ids * 7) % 5  # noqa: E731
    edges = EDGES.assign(weight=EDGES["weight"] + height(EDGES["source"]) - height(EDGES["target"]))
    with make(edges, n_shards=3) as graph:
        expected = nx.single_source_bellman_ford_path_length(twin(edges), 3)
        assert_values(dt.shortest_paths(graph, 3), expected, np.inf)
        with pytest.raises(ValueError, match="weights of 0 or more"):
            dt.pagerank(graph)
    path, rounds = np.arange(50_000), []
    weights = [*np.ones(49_999), -3.001]
    with dt.Graph.from_edges([*path[:-1], 5], [*path[1:], 2], weights) as graph:
        assert dt.shortest_paths(graph, 49_990)[49_999] == 9
        with pytest.raises(ValueError, match="negative cycle, through vertex 2"):
            dt.shortest_paths(graph, 0, callback=rounds.append)
        assert len(rounds) < 16
    for directed, target in [(True, "a"), (False, "b")]:
        with pytest.raises(ValueError, match="negative cycle"):
            dt.shortest_paths(dt.Graph.from_edges(["a"], [target], [-1], directed), "a")


@pytest.mark.parametrize(
    "ids",
    [[-(2**63), -1, 2**60, 2**60 + 1], [-1, 5, 2**64, 2**64 + 1], ["007", "7", "7.0", "日本"]],
)
def test_ids_are_kept_exactly(ids):
    with dt.Graph.from_edges(ids[:2], ids[1:3], vertices=ids[3:], n_shards=2) as graph:
        assert dt.connected_components(graph).to_dict() == {
            **dict.fromkeys(ids[:3], ids[0]),
            ids[3]: ids[3],
        }
        assert dt.shortest_paths(graph, ids[1]).tolist() == [np.inf, 0, 1, np.inf]


def test_the_form_of_the_input_does_not_matter():
    expected = dt.pagerank(make(vertices=range(80)), max_iter=3, tol=0)
    matrix = scipy.sparse.coo_array((EDGES["weight"], (EDGES["source"], EDGES["target"])), (80, 80))
    lazy = dd.from_pandas(EDGES, 4)
    ends = (
        lazy["source"].values,
        EDGES["target"].tolist(),
        lazy["weight"].repartition(npartitions=2),
    )
    for graph in (
        make(lazy, vertices=dd.from_pandas(pd.Series(range(80)), 2), n_shards=30),
        dt.Graph.from_edges(*ends, vertices=np.arange(80.0)),
        dt.Graph.from_sparse(matrix),
        dt.Graph.from_sparse(sparse.GCXS.from_scipy_sparse(matrix.tocsr())),
    ):
        pd.testing.assert_series_equal(dt.pagerank(graph, max_iter=3, tol=0), expected)
    assert expected.sum() == pytest.approx(1)
    both = dt.Graph.from_sparse(matrix + matrix.T, directed=False)
    np.testing.assert_allclose(both.degrees(weighted=True), (matrix + matrix.T).sum(axis=0))
    with pytest.raises(ValueError, match="must be symmetric"):
        dt.Graph.from_sparse(matrix, directed=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: dt.Graph.from_edges([1, None], [2, 3]), "source id is missing"),
        (lambda _: dt.Graph.from_edges([1], ["a"]), "Some vertex ids are integers"),
        (lambda _: dt.Graph.from_edges([1], [2, 3]), "source has 1, target has 2"),
        (lambda _: dt.Graph.from_edges([], []), "no rows"),
        (lambda _: dt.Graph.from_edges([1], [2], [np.nan]), "weight contains NaN"),
        (lambda _: dt.Graph.from_sparse(np.eye(2)), "square sparse matrix"),
        (lambda g: dt.shortest_paths(g, 1000), r"source names vertices that are not .*\[1000\]"),
        (lambda g: dt.pagerank(g, personalization={3: 0}), "odds above 0"),
        (lambda g: dt.pagerank(g, 1.5), "'damping' parameter"),
        (lambda _: dt.pagerank(EDGES), "must be a Graph"),
        (lambda g: dt.pregel(g, {3: 1}, "copy", np.add), "lacks or repeats"),
        (lambda g: dt.pregel(g, [1, 2], "copy", np.add), r"shape \(2,\)"),
        (lambda g: dt.pregel(g, 0, "copy", np.add, "mean"), "'combine' parameter"),
        (lambda g: dt.pregel(g, 0, lambda s, w: s[1:], np.add), "message must return a number"),
        (lambda g: dt.pregel(g, 0, "copy", lambda s, m: None), "update must return a number"),
        (lambda g: dt.pregel(g, 0, "copy", lambda s, m: (s, s)), "True or False"),
    ],
)
def test_bad_input(call, message):
    with make() as graph, pytest.raises(ValueError, match=message):
        call(graph)


def test_misuse_and_stopping_short():
    with make() as graph:
        with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
            dt.pagerank(graph, max_iter=2)
        assert "115 edges in" in str(graph.report_)
        with pytest.raises(TypeError, match="'alpha'"):
            dt.pagerank(graph, alpha=0.5)
    with pytest.raises(ValueError, match="graph is closed"):
        dt.pagerank(graph)


@pytest.mark.realdata
@pytest.mark.parametrize("name", ["wiki_vote/wiki-Vote.txt", "ego_facebook/facebook_combined.txt"])
def test_real_graphs(name, real_data):
    path, directed = real_data / "graphs" / name, name.startswith("wiki")
    other = nx.read_edgelist(path, nodetype=int, create_using=nx.DiGraph if directed else nx.Graph)
    with dt.read_edges(path, directed) as graph:
        assert_as_networkx(graph, other, 30)


def ldbc_graph(stem, directed):
    """Some of the inputs are lists of neighbours, in which an undirected edge comes twice."""
    if (edges := stem.with_suffix(".e")).exists():
        return dt.read_edges(edges, directed, vertices=stem.with_suffix(".v"))
    rows = [list(map(int, line.split())) for line in stem.read_text().splitlines() if line.strip()]
    pairs = {(v, w) if directed else (min(v, w), max(v, w)) for v, *others in rows for w in others}
    ends = zip(*pairs, strict=True)
    return dt.Graph.from_edges(*ends, directed=directed, vertices=[row[0] for row in rows])


@pytest.mark.realdata
@pytest.mark.parametrize("example", [False, True])
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("name", ["pr", "wcc", "sssp", "bfs", "cdlp"])
def test_ldbcs_published_outputs(name, directed, example, real_data):
    folder, kind = real_data / "graphs/ldbc_validation", "dir" if directed else "undir"
    stem, output = folder / name / f"{kind}-input", folder / name / f"{kind}-output"
    if example:
        stem = folder / f"example/example-{kind}ected"
        output = stem.with_name(f"{stem.name}-{name.upper()}")
    source = 2 if example and not directed else 1
    n_rounds = 2 if example else 5 if name == "cdlp" else 14 if directed else 26
    with ldbc_graph(stem, directed) as graph:
        found = {
            "pr": lambda: dt.pagerank(graph, max_iter=n_rounds, tol=None, weighted=False),
            "wcc": lambda: dt.connected_components(graph),
            "sssp": lambda: dt.shortest_paths(graph, source),
            "bfs": lambda: dt.shortest_paths(graph, source, weighted=False).clip(upper=2.0**63),
            "cdlp": lambda: dt.label_propagation(graph, n_rounds),
        }[name]()
    assert_values(found, dict(np.loadtxt(output).tolist()), rtol=1e-4)
