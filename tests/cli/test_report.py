import base64
import csv
import re
import shlex
import statistics
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from traso.store.workspace.catalog import Store

RELEASED = Path(__file__).parents[1] / "store" / "format1"
NASTY = "<script>alert(1)</script> $x^ & | =cmd"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        drawings = [ElementTree.fromstring(base64.b64decode(s.partition(",")[2])) for s in sources if "svg" in s[:20]]
        self.figures = [" ".join(drawing.itertext()) for drawing in drawings]
        self.pictures = len(sources) - len(drawings)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def commands(self):
        return [shlex.split(text)[1:] for text in self.texts if text.startswith("traso ") and "--out" in text]


def figures_in(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def whole(chain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    cli = type(chain["cli"])(folder / "store")
    outputs = [word for name in ("r.html", "r.csv") for word in ("--out", folder / name)]
    return cli("report", *outputs, after=chain["sweep"], track=True), folder


def test_the_page_stands_alone_and_has_every_part(whole):
    result, folder = whole
    page = Page(folder / "r.html")
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    for words in ("class", "passed on", "Step size", "generation", "After epoch 3", "KL distance", "ROC", "mean AUC"):
        assert any(words in figure for figure in page.figures), words
    assert (page.pictures, "too fragile" in page.text or "benign" in page.text) == (2 * 8 * 3, True)
    logged = folder / "store" / "mlruns" / result.record["run_id"] / "artifacts" / "r.html"
    assert logged.read_bytes() == (folder / "r.html").read_bytes()


def test_its_figures_are_those_of_evaluate(whole, chain):
    metrics, text = chain["evaluate"].metrics, Page(whole[1] / "r.html").text
    found = {row["figure"]: float(row["mean"]) for row in figures_in(whole[1] / "r.csv")}
    expected = {
        "Clean": "clean_accuracy",
        "pgd": "accuracy/pgd",
        "Worst case": "robust_accuracy",
        "False alarms": "fpr",
    }
    expected |= {"fgsm caught": "tpr/fgsm", "Fooled and unflagged": "undetected_rate"}
    expected |= {"If the attacker knows it": "undetected_rate/adaptive"}
    expected |= {"noise": "varied_fpr/noise", "fgsm, jpeg": "varied_tpr/jpeg/fgsm"}
    assert "False alarms under harmless changes" in text
    assert {name: found[name] for name in expected} == pytest.approx({name: metrics[k] for name, k in expected.items()})
    summary = text[text.index("How robust?") : text.index("Point at")]
    for key in ("robust_accuracy", "robust_accuracy_low", "fooled_rate", "undetected_rate", "undetected_rate/adaptive"):
        assert f"{metrics[key]:.1%}" in summary


@pytest.mark.slow
def test_its_commands_make_the_same_artifacts_again(cli, whole, chain):
    for command in Page(whole[1] / "r.html").commands:
        assert cli(*command).status == 0, command
    names = [{path.name for path in Store(root).paths()} for root in (cli.store, chain["cli"].store)]
    assert names[0] == names[1]


def test_seeds_are_put_together_and_budgets_and_images_never(cli):
    def run(seed, *options, epochs=2):
        recipe = ("--method", "standard", "--epochs", epochs, "--batch-size", 32, "--seed", seed)
        trained = cli("train", "--data", "digits", *recipe)
        return cli("evaluate", "--attack", "fgsm", "--eps", "0.05,0.1", *options, after=trained).metrics

    robust = [run(seed)["robust_accuracy"] for seed in (0, 1)]
    run(0, epochs=1)
    run(0, "--limit", 100)
    run(1, "--limit", 100, "--seed", 1)
    cli(
        "evaluate",
        "--attack",
        "fgsm",
        "--norm",
        "l2",
        "--model",
        cli("train", "--method", "n-fgsm", "--epochs", 1).output,
    )
    assert cli("report", *(word for end in ("html", "csv", "md", "tex") for word in ("--out", f"r.{end}"))).status == 0
    rows = [row for row in figures_in("r.csv") if row["figure"] == "Worst case"]
    assert len({(row["budget"], row["sample"]) for row in rows}) == 2 * 3 + 1
    (both,) = [row for row in rows if row["seeds"] == "2" and row["budget"] == "L∞ 0.1"]
    assert (both["model"], both["images"], both["marks"]) == ("small-cnn, standard (epochs 2)", "898", "†")
    assert [float(both[key]) for key in ("mean", "std")] == pytest.approx(
        [statistics.mean(robust), statistics.stdev(robust)]
    )
    cell = f"{100 * statistics.mean(robust):.1f} ± {100 * statistics.stdev(robust):.1f}"
    assert f"| {cell} |" in Path("r.md").read_text()
    assert cell.replace("±", r"$\pm$") in Path("r.tex").read_text()
    assert Path("r.tex").read_text().isascii()
    assert sum("ε in L∞" in figure for figure in Page("r.html").figures) == 3


def test_names_stay_text(cli, chain):
    Path("names.txt").write_text("\n".join(f"{NASTY} {n}" for n in range(10)))
    Path("=<i>&_$.py").write_text("from traso.models.builtin import small_cnn\nmake = lambda: small_cnn(in_chans=1)")
    step = cli("import-model", "=<i>&_$.py:make", "--classes", "names.txt")
    step = cli("evaluate", "--attack", "none", after=cli("attack", "--data", "digits", "--method", "fgsm", after=step))
    cli(
        "report",
        "--title",
        NASTY,
        *(w for end in ("html", "csv", "md", "tex") for w in ("--out", f"r.{end}")),
        after=step,
    )
    page = Page("r.html")
    assert not {"script", "i"} & {tag for tag, _ in page.tags}
    assert (page.text.count(NASTY) > 8, any(NASTY[:20] in figure for figure in page.figures)) == (True, True)
    assert ["import-model", "=<i>&_$.py:make"] in [command[:2] for command in page.commands]
    assert figures_in("r.csv")[0]["model"] == "'=<i>&_$.py:make"
    assert r"=\<i\>\&\_\$.py" in Path("r.md").read_text()
    assert r"=\textless{}i\textgreater{}\&\_\$.py" in Path("r.tex").read_text()


@pytest.mark.parametrize("path", sorted(RELEASED.rglob("*.h5")), ids=lambda path: path.stem[:14])
def test_any_one_artifact_gives_a_report_even_without_its_inputs(cli, path):
    Path("alone.h5").write_bytes(path.read_bytes())
    assert cli("report", "alone.h5").status == 0
    assert path.stem in (text := Page("report.html").text)
    assert bool(re.search(r"How robust\? +\d", text)) == path.name.startswith("evaluation")


def test_a_report_replaces_only_a_report_and_can_leave_the_images_out(cli, chain):
    Path("README.md").write_text("mine")
    assert cli("report", "--out", "README.md", after=chain["attack"]).refused("left alone")
    assert cli("report", "--out", "r.pdf", after=chain["attack"]).refused(".html")
    for options, pictures in (((), 24), (("--no-gallery",), 0)):
        cli("report", chain["attack"].output, *options)
        assert Page("report.html").pictures == pictures


@pytest.mark.parametrize("name", ["r.csv", "r.tex"])
def test_an_edited_report_is_kept(cli, chain, name):
    command = ("report", chain["attack"].output, "--no-gallery", "--out", name)
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"my note")
    assert (cli(*command).refused("edited", "remove it"), Path(name).read_bytes()) == (True, edited)
    Path(name).unlink()
    assert cli(*command).status == 0


def test_a_weaker_evaluation_never_hides_a_stronger_one(cli, chain):
    strong = cli("evaluate", "--attack", "pgd-20", "--adaptive-limit", 5, after=chain["calibrate"]).metrics
    weak = ("--attack", "pgd-1,pgd-2", "--step-size", 0.001, "--adaptive-limit", 1)
    cli("evaluate", *weak, after=chain["calibrate"])
    cli("evaluate", *weak[:4], "--eps", 0.2, after=chain["train"])
    cli("evaluate", "--attack", "none", "--eps", "0.01,0.1", after=chain["attack"])
    cli("report", *Store(cli.store).paths(), chain["calibrate"].output, "--out", "r.csv")
    found = {(row["budget"], row["figure"]): row for row in figures_in("r.csv")}
    assert {budget for budget, _ in found} == {"", "L∞ 0.1", "L∞ 0.2"}
    assert float(found["L∞ 0.2", "Worst case"]["mean"]) <= strong["robust_accuracy"]
    assert float(found["L∞ 0.1", "Fooled and unflagged"]["mean"]) >= strong["undetected_rate"]
    assert (found["L∞ 0.1", "If the attacker knows it"]["total"], found["L∞ 0.1", "False alarms"]["marks"]) == (
        "5",
        "†",
    )


def test_only_detectors_that_were_asked_for_alike_are_seeds_and_an_experiment_has_its_repeats(cli):
    for seed, rates, experiment in ((0, (0.05, 0.4), "one"), (1, (0.05,), "one"), (1, (0.05,), "two")):
        recipe = ("--method", "standard", "--epochs", 2, "--batch-size", 32, "--seed", seed, "--experiment", experiment)
        trained = cli("train", "--data", "digits", *recipe)
        for rate in rates:
            guarded = cli("calibrate", "--transform", "flip", "--fpr", rate, after=trained)
            cli("evaluate", "--attack", "fgsm", "--adaptive-limit", 0, after=guarded)
    for experiment, expected in (("one", [("2", True), ("1", False)]), ("two", [("1", True)])):
        cli("report", "--experiment", experiment, "--out", "r.csv", "--out", f"{experiment}.html")
        bounds = [row for row in figures_in("r.csv") if row["figure"] == "Guaranteed at most"]
        assert [(row["seeds"], float(row["mean"]) <= 0.05) for row in bounds] == expected
    assert re.search(r"2 seeds.*\(fpr 0.05\); one of 2 here", Page("one.html").text, re.DOTALL)
