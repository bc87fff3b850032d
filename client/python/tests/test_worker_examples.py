import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("example", "events"), [("diloco", "the server got kill -9"), ("flower", "again\nround 6:")])
def test_an_example_learns_and_survives_its_kills(example, events, tmp_path):
    script = Path(__file__).parents[3] / "examples" / example / "main.py"
    output = subprocess.run(
        [sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert events in output and "same bits" in output
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 90
