import networkx as nx
import numpy as np
import pandas as pd

import dasktrain as dt

_rng = np.random.default_rng(0)
#: It has loops, repeated edges, vertices with no way out, several components and one busy target.
EDGES = pd.DataFrame(
    {
        "source": [*_rng.integers(50, size=110), 3, 3, 3, 70, 72],
        "target": [*(60 * _rng.random(110) ** 3).astype(int), 3, 9, 9, 71, 71],
        "weight": _rng.integers(0, 9, 115) / 4,
    }
)
LONELY = [-5, 99]


def make(edges=EDGES, directed=True, **options):
    ends = (
        edges["source"],
        edges["target"],
        edges["weight"] if "weight" in edges.columns else None,
    )
    return dt.Graph.from_edges(*ends, directed, **{"vertices": LONELY} | options)


def twin(edges=EDGES, directed=True, vertices=LONELY):
    kind = nx.MultiDiGraph if directed else nx.MultiGraph
    graph = nx.from_pandas_edgelist(edges, edge_attr="weight" in edges or None, create_using=kind)
    graph.add_nodes_from(vertices)
    return graph


def assert_values(found, expected, missing=np.nan, **close):
    assert set(expected) <= set(found.index)
    np.testing.assert_allclose(found, [expected.get(v, missing) for v in found.index], **close)


def assert_as_networkx(graph, other, source):
    expected = nx.pagerank(other, tol=1e-14, max_iter=1000)
    assert_values(dt.pagerank(graph), expected, atol=1e-8, rtol=0)
    lengths = nx.single_source_dijkstra_path_length(other, source)
    assert_values(dt.shortest_paths(graph, source), lengths, np.inf)
    parts = nx.connected_components(other.to_undirected(as_view=True))
    assert_values(
        dt.connected_components(graph), {v: least for p in parts for least in [min(p)] for v in p}
    )
