import subprocess
import sys
from pathlib import Path

import pytest

from tests.io.capped import QUICK


@pytest.mark.skipif(sys.platform != "linux", reason="the caps and the peak memory are Linux's")
def test_the_limits_hold_under_a_cap_on_memory_and_time():
    done = subprocess.run(
        [sys.executable, "-m", "tests.io.capped", *QUICK],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == len(QUICK)
