"""The estimator of docs/extending.md, added to a copy of the package as that page says."""

import re
import shutil
import sys

from tests.test_project import ROOT, check


def test_one_class_and_one_export_make_an_estimator_that_another_process_loads(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    module, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [export] = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    package = shutil.copytree(ROOT / "dasktrain", tmp_path / "dasktrain")
    (package / "kmeans.py").write_text(module)
    source = (package / "__init__.py").read_text()
    block_start = "if TYPE_CHECKING:\n"
    (package / "__init__.py").write_text(source.replace(block_start, f"{block_start}    {export}"))

    script = "import numpy as np\n" + script.replace("dt.KMeans = KMeans", "")
    assert "KMeans" in check(sys.executable, "-c", script, cwd=tmp_path)
    predict = "import dasktrain; print(*dasktrain.load('kmeans.dt').predict([[-9, -9], [9, 9]]))"
    assert sorted(check(sys.executable, "-c", predict, cwd=tmp_path).split()) == ["0", "1"]
