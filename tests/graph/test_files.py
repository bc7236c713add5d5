"""Edge lists from files, in Python and on the command line."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import dasktrain as dt
from dasktrain.io import delimited


def read(tmp_path, text, **options):
    (tmp_path / "edges").write_bytes(text.encode())
    return dt.read_edges(tmp_path / "edges", **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("# a graph\n% of roads\n1 2 0.5\n\n# more\n  2\t3   4e0 # the last", {}),
        ("\ufeff1\t2\t0.5\r\n2 3 4\r\n", {}),
        ("source,target,weight,\n1,2,0.5,\n2,3,4,\n", {}),
        ("1.0,2.000000e+00,0.5,\n2.0,3.000000e+00,4,\n", {}),
        ("1 2 {'weight': 0.5}\n2 3 {'kind': 'a', 'weight': np.int64(4)}\n", {}),
        ("Some main roads\nedge_id u v weight\n7 1 2 0.5\n8 2 3 4\n", {}),
        ("1 2 .5\r2 3 +4\r", {}),
        ("Roads, 2020\n\nWeight,To,From\n0.5,2,1\n,,\n# note\n4, 3, 2\n", {}),
        ("a;b;km\n1;2;0,5\n2;3;4\n", {"weight": "KM"}),
        (',source,target,kind,weight\n0,1,2,"a, b",0.5\n1,"2",3,c,4\n', {}),
        ("2::1::99::0.5\n3::2::98::4\n", {"source": 1, "target": 0, "weight": 3}),
        ('{"src": 1, "dst": 2, "cost": 0.5}\n{"src": 2, "dst": 3, "cost": 4}\n', {}),
    ],
)
def test_the_forms_of_an_edge_list(text, options, tmp_path):
    assert dt.shortest_paths(read(tmp_path, text, **options), 1).to_dict() == {1: 0, 2: 0.5, 3: 4.5}


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [
        ("007 7\n7 8\n", {}, ["007", "7", "8"]),
        ("+441 441\n1e3 1000\n", {}, ["+441", "1000", "1e3", "441"]),
        ("-0 0\n1.0 2\n", {}, ["-0", "0", "1.0", "2"]),
        ("ann,bo\nbo,cy\n", {}, ["ann", "bo", "cy"]),
        ("New York\tLos Angeles\nOslo\tNew York\n", {}, ["Los Angeles", "New York", "Oslo"]),
        ("who,whom\nann,NA\n", {"header": True}, ["NA", "ann"]),
        ("node1 node2\nnode0 node2\n", {}, ["node0", "node1", "node2"]),
        ("a b\nstart end\n", {"header": False}, ["a", "b", "end", "start"]),
        ("head,relation,tail\ndog,is,room # 5\n", {}, ["dog", "room # 5"]),
        ("1 2 {}\n3 x {}\n", {"text_ids": True}, ["1", "2", "3", "x"]),
        ("#a #b\n#b #a\n", {"comments": ""}, ["#a", "#b"]),
        ("1 2 x\n", {"weight": False}, [1, 2]),
        (f"{2**62 + 1} 2\n2.0e+00 2\n", {}, [2, 2**62 + 1]),
        (f"{2**64} 2\n2.0 2\n", {}, [str(2**64), "2", "2.0"]),
    ],
)
def test_ids_are_kept_as_written(text, options, ids, tmp_path):
    assert read(tmp_path, text, **options).vertices.tolist() == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# c\n1 2\n\n3\n4 5\n", "line 4: 1 cells where 2 are expected: '3'"),
        ("1 2\n2 3\n3 4 5\n", "line 3: 3 cells"),
        ("1 2 1\n2 3 nan\n", "line 2: its weight is not a number"),
        ("1,2\n3,\n4,5\n", "line 2: an id is missing"),
        ('1,2\n"3,4\n5,6\n7,8\n', "line 2: a quote is never closed"),
        ("1 2\nNaN 3\n", "line 2: an id is not a number"),
        ("1,2\n2,3\nsrc,dst\n3,4\n", "line 3: an id is not a number"),
        ("a,b,c\n1,2,3\n", "Name the column that has the source"),
        ("user\tfriend\nann\tbo\n", "may be a header or data"),
        ("a b\nb #c\n#c a\n", "an id starts with #"),
        ("follower followee\nann bo\n", "may be a header or data"),
        ("source,target,weight\na,b,\nb,c,2\n", "line 2: its weight is not a number"),
        ("who,whom\nann,bo\n", "may be a header or data"),
        ("1 2 3 4\n", "do not show the weight"),
        ("from,to,year\n1,2,1999\n", "do not show the weight"),
        ("# nothing\n", "has no rows"),
        ("%%MatrixMarket matrix\n2 2 1\n1 2 1\n", "from_sparse"),
    ],
)
def test_bad_edge_lists(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_many_blocks_files_and_vertices(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 100)
    lines = "".join(f"{i} {i + 1}\n" for i in range(100))
    (folder := tmp_path / "parts").mkdir()
    (folder / "0.txt").write_text(f"from to\n{lines}")
    (folder / "1.txt.gz").write_bytes(gzip.compress(b"100 101\n"))
    (folder / "2.txt").touch()
    (tmp_path / "ids").write_text("id,name\n5,five\n0500,other\n")
    assert dt.read_edges(folder).vertices.tolist() == list(range(102))
    graph = dt.read_edges(folder, vertices=tmp_path / "ids")
    assert (graph.n_vertices, graph.n_edges, graph.vertices[1]) == (103, 101, "0500")
    assert read(tmp_path, "from,to\n", vertices=tmp_path / "ids").n_vertices == 2
    with pytest.raises(ValueError, match="line 101: 1 cells"):
        read(tmp_path, f"{lines}oops\n")
    pd.DataFrame({"To": ["b"], "From": [1], "note": "x"}).to_parquet(tmp_path / "e.parquet")
    assert dt.read_edges(tmp_path / "e.parquet").degrees().to_dict() == {"1": 1, "b": 0}


def test_the_header_of_a_vertex_file(tmp_path):
    (path := tmp_path / "ids").write_text("ann\ndee\n")
    with pytest.raises(ValueError, match=r"ids, line 1 may be a header.*Pass vertices_header"):
        read(tmp_path, "from,to\nbo,cy\n", vertices=path)
    graph = read(tmp_path, "from,to\nbo,cy\n", vertices=path, vertices_header=False)
    assert graph.vertices.tolist() == ["ann", "bo", "cy", "dee"]


def test_the_options_shared_with_tables(tmp_path):
    (path := tmp_path / "edges").write_text("é 2021 v2\né\tb\t0,5\n", "utf-16")
    graph = dt.read_edges(path, skip_rows=1, decimal=",", encoding="utf-16")
    assert dt.shortest_paths(graph, "é").to_dict() == {"b": 0.5, "é": 0}


def test_the_command(run):
    Path("edges").write_text("1 2 5\n2 3 1\n1 3 9\n7 7 1\n")
    assert run("graph shortest-paths edges --from 1").split() == [
        "vertex,distance",
        "1,0",
        "2,5",
        "3,6",
        "7,inf",
    ]
    assert run("graph shortest_paths edges --from 3 --unweighted --undirected").split()[1] == "1,1"
    assert (
        run("graph pagerank edges --top 1 --from 7 --quiet")
        .split()[1]
        .startswith(("7,0.9999", "7,1"))
    )
    assert run("graph label-propagation edges --max-iter 1").split()[1] == "1,2"
    run("graph connected-components edges -o out.parquet --report report.json")
    assert pd.read_parquet("out.parquet").to_dict("list") == {
        "vertex": [1, 2, 3, 7],
        "component": [1, 1, 1, 7],
    }
    assert json.loads(Path("report.json").read_text())["name"] == "connected_components"
    assert "not in the graph: ['9']" in run("graph shortest-paths edges --from 9", code=1)
    assert "would be overwritten" in run("graph pagerank edges -o edges", code=1)
    Path("edges").write_text("1 2 3 4\n")
    assert "as --weight, or --unweighted" in run("graph pagerank edges", code=1)
