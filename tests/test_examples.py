import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_the_papers_table_has_a_row_for_a_run(tmp_path):
    small = ["--data", "digits", "--arch", "small-cnn", "--epochs", "8", "--limit", "2"]
    command = [sys.executable, EXAMPLES / "paper_tables.py", *small, "--only", "PGD-AT-linear 16/255"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    header, _, (name, clean, *attacked, _) = (
        line.strip("| ").split(" | ") for line in done.stdout.strip().splitlines()
    )
    assert (name, len(header)) == ("PGD-AT-linear 16/255, adv", 9)
    assert float(clean) >= max(map(float, attacked)) > 0


@pytest.mark.slow
def test_the_python_example_hardens_and_guards(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / "own_model.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, hardened = map(float, re.findall(r"robust ([\d.]+)%", done.stdout))
    fooled, unflagged = map(float, re.findall(r"(?:fooled|unflagged): ([\d.]+)%", done.stdout))
    assert (hardened > plain + 5, unflagged < fooled, list(tmp_path.iterdir())) == (True, True, [])


def test_no_example_goes_untested():
    assert all(f'"{path.name}"' in Path(__file__).read_text(encoding="utf-8") for path in EXAMPLES.glob("*.py"))
