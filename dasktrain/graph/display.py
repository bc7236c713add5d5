"""What a notebook shows of a graph. Showing it asks nothing of the cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dasktrain.report import summary
from dasktrain.report.card import Card, listing

if TYPE_CHECKING:
    from dasktrain.graph.graph import Graph


def card(graph: Graph) -> Card:
    kind = f"{'' if graph.directed else 'un'}directed, {'' if graph.weighted else 'un'}weighted"
    facts = {
        "Vertices": f"{graph.n_vertices:,}",
        "Edges": f"{graph.n_edges:,}; {graph.n_edges / graph.n_vertices:.3g} for each vertex",
        "Ids": listing(graph.vertices, 6),
        "State": "closed" if graph._resident is None else "open; close() frees its edges",
    }
    reports = [graph.report_] if hasattr(graph, "report_") else []
    folded = [summary.card(report, f"Report of {report.name}") for report in reports]
    return Card("Graph", kind, facts, folded=folded)
