import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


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
