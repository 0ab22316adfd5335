"""What a tracking server gets, and the life of the store's own database."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.pictures import save_digits
from tests.processes import query
from traso.store.tracking import mlflow_link
from traso.store.tracking.mlflow_database import database_uri
from traso.store.tracking.paths import file_names, without_folders
from traso.store.tracking.tracker import Tracker

NET = "from traso.models.builtin import small_cnn\nbuild = lambda: small_cnn(in_chans=1)"
ATTACK = "def noise(task, mask=''):\n    return task.random_start()"


@pytest.fixture
def tracked(cli, chain):
    """A store with a database of runs, which is quicker to copy than to make."""
    cli.store.mkdir()
    return Path(shutil.copy(chain["cli"].store / "mlflow.db", cli.store))


@pytest.fixture
def server(chain, tmp_path_factory, monkeypatch):
    """A team's database in a folder of its own, which gets all that a server would."""
    folder = tmp_path_factory.mktemp("team")
    shutil.copy(chain["cli"].store / "mlflow.db", folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(folder / "mlflow.db"))
    monkeypatch.setenv("TRASO_EXPERIMENT", "team")
    mlflow_link.open_client(folder, None).create_experiment("team", (folder / "files").as_uri())
    return folder


def received(server):
    return b"".join(path.read_bytes() for path in server.rglob("*") if path.is_file())


@pytest.mark.parametrize("later", [False, True], ids=["live", "by sync"])
def test_a_server_gets_no_folder_and_no_image_unless_it_is_asked(cli, server, digits_test, tmp_path, later):
    project = tmp_path / "Jane Roe, private"
    save_digits(digits_test[:30], project / "photos", by_class=True)
    (project / "net.py").write_text(NET)
    (tmp_path / "mine.py").write_text(ATTACK)
    cli.store = project / "store"
    step = cli("import-data", project / "photos", "--out", f"{project.name}/data.h5", track=not later)
    step = cli("import-model", f"{project}/net.py:build", after=step, track=not later)
    options = ("--method", f"fgsm,{tmp_path}/mine.py:noise", "--param", f"mask={project}/mask.png", "--eps", "8/255")
    step = cli("attack", *options, after=step, track=not later)
    assert not later or cli("sync").metrics == {"runs": 3, "failed": 0}
    outs = ("--out", project / "r.html", "--out", project / "r.csv")
    assert cli("report", *step.record["outputs"], *outs, track=True).stderr.count("Tracking failed") == 0
    for secret in ("Jane", "Roe", "private", tmp_path.name, "image/png"):
        assert secret.encode() not in received(server), secret
    assert {("eps", "['8/255']"), ("spec", "net.py:build")} <= set(query(server, "select key, value from params"))
    assert b"Attack success at" in next(server.rglob("r.html")).read_bytes()
    page = (project / "r.html").read_bytes()
    assert (b"image/png" in page, b"Jane Roe" in page) == (True, True)
    if not later:
        cli("report", *step.record["outputs"], "--out", project / "all.html", "--upload", track=True)
        assert next(server.rglob("all.html")).read_bytes() == page


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (r"C:\Users\Jane Roe\net.py:build", "net.py:build"),
        ("patients/2024/05/", "05"),
        ("../a, b/c.csv", "c.csv"),
        ("timm:local-dir:/home/jane/vit", "vit"),
        (str(Path.home()), "~"),
        ("2/255,4/255", "2/255,4/255"),
        ("alpha=0.5/255", "alpha=0.5/255"),
    ],
)
def test_a_value_keeps_only_its_last_name(text, left):
    assert file_names({"a": [text]}) == {"a": [left]}


def test_a_title_loses_its_folders_and_keeps_its_fractions():
    title = "train timm:local-dir:/home/Jane Roe/vit: trades at L∞ 8/255, seed 0"
    assert without_folders(title) == "train timm:local-dir:vit: trades at L∞ 8/255, seed 0"


def test_any_name_gives_a_key_that_mlflow_takes(cli, tracked, caplog):
    names = ["n.../../x.py", "../y", "/z", "a//b", "c/", "a+b", "a_b", "k" * 300, "k" * 301, "."]
    tracker = Tracker(cli.store, lambda: cli.store / "draft")
    tracker.connect()
    tracker.begin("0", "test", {})
    tracker.log_parameters({name: number for number, name in enumerate(names)})
    tracker.log_metrics(dict.fromkeys(names, 1.0))
    assert "Tracking failed" not in caplog.text
    assert sorted(map(int, tracker.client.get_run(tracker.run_id).data.params.values())) == list(range(len(names)))


def test_a_deleted_experiment_is_named_with_two_ways_on(cli, tracked, monkeypatch):
    from mlflow.experiments import commands

    assert cli("import-data", "digits", track=True).status == 0
    client = mlflow_link.open_client(cli.store, None)
    client.delete_experiment(number := client.get_experiment_by_name("traso").experiment_id)
    assert cli("sync").metrics == {"runs": 0, "failed": 0}
    refusal = cli("import-data", "digits", track=True)
    assert refusal.refused(
        "'traso' was deleted", "--experiment", f"mlflow experiments restore --experiment-id {number}"
    )
    assert cli("import-data", "digits", "--experiment", "other", track=True).status == 0
    cli("import-model", "small-cnn", "--experiment", "traso")
    assert (cli("sync").status, cli("sync", "--experiment", "other").metrics) == (1, {"runs": 1, "failed": 0})
    with monkeypatch.context() as patch:
        patch.setenv(*refusal.stderr.split()[-1].split("=", 1))
        commands.main(["restore", "--experiment-id", number], standalone_mode=False)
    assert cli("import-data", "digits", track=True).status == 0


def dump(database):
    with closing(sqlite3.connect(database)) as connection:
        return list(connection.iterdump())


def test_a_migration_that_is_cut_short_leaves_the_database_as_it_was(cli, monkeypatch):
    from alembic import command
    from alembic.operations import Operations

    # As MLflow 3.6 would have left it.
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _, real=command.upgrade: real(config, "bf29a5ff90ea"))
        cli.store.mkdir()
        with pytest.raises(Exception, match="out-of-date"):
            mlflow_link.open_client(cli.store, lambda: cli.store / "old")
    database = (cli.store / "old").rename(cli.store / "mlflow.db")
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("insert into experiments (experiment_id, name, lifecycle_stage) values (7, 'old', 'active')")
    before = dump(database)

    def create_and_stop(*arguments, real=Operations.create_table, **options):
        real(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Operations, "create_table", create_and_stop)
        assert cli("import-data", "digits", track=True).status == 130
    assert dump(database) == before
    assert cli("import-data", "digits", track=True).status == 0
    assert {"old", "traso"} <= {name for (name,) in query(cli.store, "select name from experiments")}


def test_a_database_that_needs_no_migration_stays_the_same_file(cli, tracked):
    query(cli.store, "pragma user_version = 0")
    inode = tracked.stat().st_ino
    assert (cli("import-data", "digits", track=True).status, tracked.stat().st_ino) == (0, inode)


def test_a_database_that_cannot_be_used_is_left_alone_and_the_remedy_works(cli, tracked):
    with closing(sqlite3.connect(tracked)) as connection, connection:
        connection.execute("update alembic_version set version_num = 'ffffffffffff'")
    cli("import-data", "digits")
    assert cli("import-data", "digits", track=True).refused("a newer MLflow wrote it", "traso sync")
    tracked.write_text("no database at all, and long enough to be told from an empty one")
    assert cli("sync").refused("not a database", "move that file away")
    tracked.rename("elsewhere.db")
    assert cli("sync").metrics == {"runs": 1, "failed": 0}
