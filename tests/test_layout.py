import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# These two only pass on what the layers offer.
FRONT_DOORS = (ROOT / "traso" / "__main__.py", ROOT / "traso" / "__init__.py")
FORBIDDEN = {
    "traso": ("traso.detect", "traso.store", "traso.cli", "typer", "mlflow", "h5py"),
    "detect": ("traso.store", "traso.cli", "typer", "mlflow", "h5py"),
    "store": ("traso.cli", "typer"),
}


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if path.resolve() == path and path not in FRONT_DOORS]


def test_imports_run_one_way():
    for folder, forbidden in FORBIDDEN.items():
        for path in sources(folder):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    assert not any((prefix + alias.name).startswith(forbidden) for alias in node.names), path


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT).parts for folder in (*FORBIDDEN, "cli") for path in sources(folder)}
    assert sorted(listed) == sorted(".".join(parts if parts[0] == "traso" else ("traso", *parts)) for parts in folders)


def test_models_know_nothing_of_the_runtime():
    for folder in ("data", "models", "threats", "torch_internals"):
        assert not [path for path in sources(f"traso/{folder}") if "from traso.runtime" in path.read_text("utf-8")]


def test_private_operators_lie_in_one_folder():
    private = re.compile(r"torch\._(?!dynamo)[a-zA-Z]|torch\.ops\b|_python_dispatch|\._saved_")
    found = [
        path for folder in (*FORBIDDEN, "cli") for path in sources(folder) if private.search(path.read_text("utf-8"))
    ]
    assert {path.parent.name for path in found} == {"torch_internals"}
