"""A model beside its ONNX, TorchScript and exported forms; and a Hugging Face model beside transformers itself.

python -m benchmarks.formats forms MODEL --data SOURCE [--count 200] [--eps 8/255] [--also FILE]
python -m benchmarks.formats hub NAME --data FOLDER
"""

import io
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from PIL import Image
from torch import Tensor, nn
from torch.jit import _serialization, _trace

import traso
from benchmarks.measuring import cpu_timed, print_header, print_row
from traso.data.sources import read_dataset
from traso.models.examination import examine
from traso.models.formats.onnx_export import as_onnx
from traso.models.pairing import images_for

app = typer.Typer()


def save_forms(model: nn.Module, images: Tensor, folder: Path) -> list[Path]:
    """Save the model as teams do: for batches of any size, and for one image."""
    with warnings.catch_warnings(action="ignore"):
        _serialization.save(_trace.trace(model, images[:1]), folder / "traced.pt")
        torch.export.save(program := torch.export.export(model, (images[:1],)), folder / "one.pt2")
        torch.onnx.export(program, (), folder / "one.onnx", verbose=False, external_data=False)
    return sorted(folder.iterdir())


@app.command()
def forms(
    model: str,
    data: str = "cifar10",
    count: int = 200,
    eps: str = "8/255",
    also: Annotated[list[Path] | None, typer.Option()] = None,
) -> None:
    module = traso.load_model(model)
    sample = images_for(module, read_dataset(data)).sample(count, seed=0)
    images, plain = sample.read(), examine(module, sample)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "free.onnx").write_bytes(as_onnx(plain, module.card, images[:2])[0])
        paths = [*save_forms(plain, images, Path(folder)), *(also or ())]
        models = {"the module": module} | {path.name: traso.load_model(path) for path in paths}
    print_header("Form", "Clean", "Ensemble", "Reliable", "PGD-10's CPU time", "Against the module")
    seconds = {}
    for name, own in models.items():
        found = traso.evaluate(own, images, sample.labels, eps=eps)
        _, seconds[name] = cpu_timed(partial(traso.attack, own, images, sample.labels, "pgd-10", eps=eps))
        counts = [f"{rate.count} of {rate.total}" for rate in (found.clean_accuracy, found.robust_accuracy) if rate]
        ratio = seconds[name] / seconds["the module"]
        print_row([name, *counts, found.reliable, f"{seconds[name]:.1f} s", f"{ratio:.2f}×"])


@app.command()
@torch.no_grad()
def hub(name: str, data: Annotated[str, typer.Option()]) -> None:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    dataset, model = read_dataset(data), traso.load_model(f"hf:{name}")
    images, files = images_for(model, dataset), dataset.splits["test"].images
    found = traso.evaluate(model, images.read(), images.labels, "none")
    processor, network = AutoImageProcessor.from_pretrained(name), AutoModelForImageClassification.from_pretrained(name)
    same = 0
    for row, prediction in enumerate(found.predictions):
        image = Image.open(io.BytesIO(files.read(row))).convert("RGB")
        same += int(network(**processor(image, return_tensors="pt")).logits.argmax() == prediction)
    print_header("Model", "Right", "As transformers predicts")
    print_row([name, f"{found.clean_accuracy.count} of {len(images)}", f"{same} of {len(images)}"])


if __name__ == "__main__":
    app()
