"""Every step under Windows' rules, and with its encodings."""

import ast
import gc
import os
import subprocess
from pathlib import Path

import pytest

from tests.processes import TRASO
from tests.test_layout import sources
from tests.windows import windows_rules
from traso.store.workspace.catalog import Store

needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files are found through /proc")
MINE = "def noise(task):\n    return task.random_start()\ndef bad(task):\n    raise KeyboardInterrupt"


@needs_proc
def test_the_rules_refuse_what_windows_does(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    with windows_rules(tmp_path) as refused, (folder / "a:b").open("w"):
        for action in ((folder / "a:b").unlink, lambda: folder.rename(tmp_path / "other")):
            with pytest.raises(PermissionError):
                action()
    assert len(refused) == 3


@needs_proc
@pytest.mark.slow
def test_every_step_runs_where_an_open_file_cannot_be_renamed_or_removed(cli, tmp_path):
    def step(*arguments, status=0, **options):
        result = cli(*arguments, **options, track=True)
        assert (result.status, refused, "Tracking failed" in result.stderr) == (status, [], False), result.stderr
        # As when its process ends.
        gc.collect()
        return result

    Path("mine.py").write_text(MINE)
    Path("empty").mkdir()
    few = ("--limit", 30)
    # Or each collection would look through all of torch.
    gc.freeze()
    try:
        with windows_rules(tmp_path) as refused:
            for _ in range(2):
                data = step("import-data", "digits", "--out", "data.h5")
            Store(cli.store).paths()[0].write_bytes(Path("data.h5").read_bytes()[:-9] + b"damaged!!")
            step("import-data", "digits")
            step("import-model", "small-cnn", "--out", "model.h5")
            recipe = ("--method", "standard", "--epochs", 3, "--batch-size", 32, "--no-augment", "--eps", 0.3)
            model = step("train", *recipe, "--out", "model.h5", after=data)
            step("optimize-strategy", "--population", 2, "--generations", 1, "--probe-size", 8, after=model)
            step("attack", "--method", "fgsm,mine.py:bad", *few, after=model, status=130)
            step("attack", "--method", "fgsm,mine.py:noise", "--eps", "8/255", "--out", "sets.h5", *few, after=model)
            attacked = step("attack", "--method", "fgsm", *few, after=model)
            guarded = step("calibrate", "--transform", "flip", after=attacked)
            for _ in range(2):
                step("detect", "--csv", "verdicts.csv", after=guarded)
                step("export", "model.h5", "--out", "weights.pt", "--overwrite")
                step("report", "--out", "tables.csv")
            step("evaluate", "--attack", "fgsm", "--adaptive-limit", 0, *few, after=guarded)
            step("sweep", "--transform", "flip", "--limit", 60, after=attacked)
            step("report", data.output)
            for out in ("empty", "set.npz"):
                step("export", attacked.output, "--out", out)
            step("export", guarded.output, "--out", "served")
            (cli.store / "mlflow.db").unlink()
            for path in Store(cli.store).paths()[:]:
                if not path.name.startswith(("dataset", "adversarial")):
                    step("inspect", path)
                    path.unlink()
            assert step("sync").metrics["runs"] > 0
            step("list")
            step("prune", "--older-than", "0s", "--delete")
    finally:
        gc.unfreeze()
    assert (refused, Store(cli.store).paths(), list((cli.store / "work").iterdir())) == ([], [], [])


@needs_proc
def test_a_file_that_another_program_has_open_is_named(cli, tmp_path):
    cli("import-data", "digits", "--out", "data.h5")
    with windows_rules(tmp_path), Path("data.h5").open("rb"):
        assert cli("import-data", "digits", "--out", "data.h5").refused("data.h5", "Close any program")
    assert cli("import-data", "digits", "--out", "data.h5").status == 0


def test_help_prints_in_a_windows_code_page():
    done = subprocess.run(
        [*TRASO, "attack", "--help"], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert (done.returncode, b"--step-size" in done.stdout) == (0, True)


def test_the_source_uses_nothing_of_posix_alone_and_no_default_encoding():
    modules = {"fcntl", "resource", "pwd", "grp", "termios"}
    names = {"getuid", "geteuid", "fork", "execv", "execve", "killpg", "setsid", "statvfs", "sysconf", "mkfifo"}
    names |= {"SIGKILL", "SIGALRM", "SIGHUP", "SIGPIPE", "sched_getaffinity", "symlink_to"}
    for path in (path for folder in ("traso", "detect", "store", "cli") for path in sources(folder)):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            # One that is indented is for its own platform.
            if isinstance(node, ast.Import | ast.ImportFrom) and not node.col_offset:
                assert modules.isdisjoint([getattr(node, "module", ""), *(alias.name for alias in node.names)]), path
            assert not isinstance(node, ast.Attribute) or node.attr not in names, path
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("read_text", "write_text"):
                assert "encoding" in [keyword.arg for keyword in node.keywords], path
