import os
import pty
import subprocess
import time
from pathlib import Path

import pytest
import typer

from tests.processes import TRASO, query
from traso.cli.app import app
from traso.cli.output import terminal
from traso.store.hdf5.artifact import Artifact

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_groups_its_options_and_has_an_example_that_parses(name):
    command = COMMANDS[name]
    assert all(option.rich_help_panel and option.help for option in command.params if option.opts[0].startswith("--"))
    _, *arguments = command.help.partition("Example: traso ")[2].split()
    assert command.make_context(name, arguments).params


def test_a_misspelt_name_gets_a_suggestion(cli, chain):
    assert cli("evalute").refused("'evaluate'")
    assert cli("evaluate", "--atack", "pgd").refused("--attack")
    assert cli("train", "--data", "digits", "--method", "trade").refused("Did you mean 'trades'")
    assert cli("attack", "--method", "deepfol", after=chain["train"]).refused("Did you mean 'deepfool'")


def test_the_shell_completes_commands_and_options():
    for words, expected in (("traso ev", "evaluate\n"), ("traso train --epo", "--epochs\n")):
        asked = {"_TRASO_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert subprocess.run(TRASO, env=os.environ | asked, capture_output=True, text=True).stdout == expected


@pytest.mark.parametrize("no_color", [False, True])
def test_no_color(no_color):
    reader, writer = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm-256color"} | ({"NO_COLOR": "1"} if no_color else {})
    with subprocess.Popen([*TRASO, "list", "--help"], env=environment, stdout=writer) as process:
        process.wait()
    shown = os.read(reader, 1 << 16).decode()
    assert "Example" in shown
    assert any(f"{colour}m" in shown for colour in range(31, 37)) != no_color


def test_traso_toml_gives_defaults_which_options_and_the_pipe_go_before(cli, chain):
    Path("traso.toml").write_bytes(
        'data = "missing"\r\neps = "8/255"\r\nlimit = 30\r\ntag = ["by=Zoë"]\r\n[train]\r\nno-augment = true\r\n'
        "[evaluate]\r\nattack = ['fgsm', 'pgd-2']\r\nlimit = 20\r\n".encode("utf-8-sig")
    )
    evaluated = cli("evaluate", after=chain["train"])
    assert (evaluated.metrics["n"], evaluated.metrics["eps"], evaluated.record["tags"]) == (20, 8 / 255, {"by": "Zoë"})
    assert "accuracy/pgd-2" in evaluated.metrics
    assert cli("evaluate", "--limit", 7, after=chain["train"]).metrics["n"] == 7
    trained = Artifact.open(Path(cli("train", "--data", "digits", "--epochs", 1, "--method", "standard").output))
    assert (trained.settings["recipe"]["augment"], trained.settings["limit"]) == (False, 30)
    assert {"--no-augment", "8/255"} <= set(trained.provenance["arguments"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("[evalute]\nlimit = 3", "Did you mean 'evaluate'"),
        ("limit = ", "traso.toml"),
        ("json = 'yes'", "true or false"),
        ("trust = 'theirs.py'", "command line"),
        ("[attack]\nmethod = ['pgd', 'theirs.py:run']", "Python file"),
        ("[prune]\ndry-run = false", "command line"),
    ],
)
def test_a_bad_traso_toml_is_refused(cli, text, words):
    Path("traso.toml").write_text(text)
    assert cli("list").refused(words)


def test_a_pipe_keeps_its_experiment_and_methods_log_the_same_keys(cli):
    for method in ("standard", "traso"):
        options = ("--method", method, "--epochs", 2, "--limit", 200, "--experiment", "methods", "--tag", f"m={method}")
        trained = cli("train", "--data", "digits", *options, track=True)
    cli("evaluate", "--attack", "none", "--tag", "step=last", after=trained, track=True)
    joined = "runs join experiments using (experiment_id) join tags using (run_uuid)"
    assert query(
        cli.store, f"select runs.name, experiments.name, value from {joined} where key = 'm' order by start_time"
    ) == [
        ("train standard at L∞ 8/255, seed 0, small-cnn", "methods", "standard"),
        ("train traso at L∞ 8/255, seed 0, small-cnn", "methods", "traso"),
        ("evaluate traso small-cnn, seed 0: L∞ 8/255", "methods", "traso"),
    ]
    keys = "select key from latest_metrics join runs using (run_uuid) where name like 'train {}%' order by key"
    assert query(cli.store, keys.format("standard")) == query(cli.store, keys.format("traso"))
    assert cli("import-data", "digits", "--tag", "bare").refused("KEY=VALUE")


def test_a_log_file_gets_whole_lines_even_while_one_block_lasts(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_LOG_FILE_SECONDS", 0.01)
    with terminal.reporting(quiet=False) as progress:
        progress("[red]attacking", 1, 4)
        while not (said := capsys.readouterr().err):
            time.sleep(0.01)
    assert said.startswith("[red]attacking: 25% after 0:00:0")
    assert not {"\r", "\x1b"} & set(said)
