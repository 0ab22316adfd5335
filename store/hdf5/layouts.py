"""Which arrays each kind must hold.

A layout is a type and then a name for each axis, such as "float n d". Axes of one name are of one length, `_` is of
any, and none is empty. An array whose layout starts with `?` may be missing.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from traso.data.dataset import MAX_CLASSES, NO_LABEL

_TYPES = {
    "int": ("<i8",),
    "float": ("<f4", "<f8"),
    "number": ("<i8", "<f2", "<f4", "<f8"),
    "bool": ("|b1",),
    "byte": ("|u1",),
    "side": ("|i1",),
    "float32": ("<f4",),
    "float64": ("<f8",),
    "pixel": ("|u1", "<f4"),
    "text": ("|S",),
}
Arrays = Mapping[str, Any]
Layouts = Iterator[tuple[str, str]]


def check_arrays(kind: str, settings: Mapping[str, Any], arrays: Arrays) -> None:
    lengths: dict[str, int] = {}
    for name, layout in _LAYOUTS[kind](settings, arrays):
        if layout.startswith("?") and name not in arrays:
            continue
        (type_name, *axes), array = layout.lstrip("?").split(), arrays.get(name)
        fits = array is not None and array.dtype.str.startswith(_TYPES[type_name]) and array.ndim == len(axes)
        for axis, length in zip(axes, array.shape, strict=True) if fits and array is not None else ():
            expected = int(axis) if axis.isdecimal() else length if axis == "_" else lengths.setdefault(axis, length)
            fits = fits and length == expected > 0
        _require(fits, name)


def _require(condition: Any, name: str) -> None:
    if not condition:
        raise ValueError(f"its {name} is missing or not valid")


def _require_within(arrays: Arrays, name: str, least: int, end: int, *, rising: bool = False) -> None:
    values = arrays[name][()]
    _require(least <= values.min() <= values.max() < end and not (rising and (np.diff(values) <= 0).any()), name)


def _numbered(arrays: Arrays, group: str) -> list[str]:
    return sorted({name.split("/")[1] for name in arrays if name.startswith(f"{group}/")})


def _dataset(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    for split in {"test", *(name.rpartition("/")[0] for name in arrays if name.endswith("/labels"))}:
        _require(split in ("train", "validation", "test"), split)
        yield from ((f"{split}/{name}", f"int {split}") for name in ("labels", "keys"))
        _require_within(arrays, f"{split}/labels", 0 if settings["classes"] else NO_LABEL, len(settings["classes"]))
        if f"{split}/images" in arrays:
            size = " ".join(map(str, settings["size"] or ()))
            yield f"{split}/images", f"pixel {split} {settings['channels']} {size or '0 0'}"
            continue
        yield from {f"{split}/files": "byte _", f"{split}/names": f"text {split}"}.items()
        yield f"{split}/offsets", f"int {len(arrays[f'{split}/names']) + 1}"
        _require_within(arrays, f"{split}/offsets", 0, len(arrays[f"{split}/files"]) + 1, rising=True)
        if any(name.startswith(f"{split}/skipped") for name in arrays):
            yield from ((f"{split}/skipped/{name}", f"text skipped-{split}") for name in ("names", "errors"))


def _model(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield "seen_keys", "?int _"
    if "recipe" in settings:
        curves = {"epoch", "train/loss", "val/clean_accuracy", "val/robust_accuracy"}
        curves |= {name.removeprefix("history/") for name in arrays if name.startswith("history/")}
        yield from ((f"history/{name}", "number epochs") for name in curves)
    for epoch in _numbered(arrays, "features"):
        _require(epoch.isdecimal() or epoch == "labels", f"features/{epoch}")
        yield from {"features/labels": "int n", f"features/{epoch}": "number n" + " _" * epoch.isdecimal()}.items()


def _strategy(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from ((f"records/{name}", "number searches") for name in ("epoch", "eps", "step_size", "steps", "fitness"))
    yield from ((name, "number searches") for name in arrays if name.startswith("records/"))
    for name, most in (("eps", 1e30), ("step_size", 1e30), ("steps", 1e6)):
        _require(((values := arrays[f"records/{name}"][()]) > 0).all() and (values < most).all(), f"records/{name}")
    for n in range(len(arrays["records/eps"])):
        yield from {
            f"searches/{n}/population": f"float g{n} p{n} 3",
            f"searches/{n}/fitness": f"float g{n} p{n}",
        }.items()


def _adversarial(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from {
        "images": "float32 n _ _ _",
        "distance": "float32 n",
        "success": "bool n",
        "attempted": "bool n",
    }.items()
    yield from ((name, "int n") for name in ("labels", "source_index", "source_key", "predictions"))
    yield "targets", "?int n"
    _require_within(arrays, "labels", 0, MAX_CLASSES)
    _require_within(arrays, "source_index", 0, 1 << 40, rising=True)


def _detector(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from {"calibration/distance": "float64 n", "calibration/source_index": "int n"}.items()
    yield from {"calibration/keys": "?int n", "fit/keys": "?int _", "fit/sets": "?text _"}.items()
    yield from ((f"fit/distance/{n}", "float64 _") for n in range(len(arrays.get("fit/sets", ()))))
    most = len(arrays["calibration/distance"]) + bool(settings.get("cuts"))
    _require(max(settings["lower_count"], settings["upper_count"]) <= most, "lower_count or upper_count")


def _detections(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from ((name, "int n") for name in ("prediction", "source_index", "set"))
    yield from {"distance": "float n", "flagged": "bool n", "side": "side n", "p_value": "?float n"}.items()
    yield from {"names": "?text n", "errors": "?text n"}.items()
    _require_within(arrays, "set", 0, len(settings["sets"]))
    _require_within(arrays, "side", -1, 3)


def _evaluation(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from ((name, "int n") for name in ("source_index", "source_key", "labels", "predictions"))
    _require_within(arrays, "labels", 0, MAX_CLASSES)
    scores = "float64 n" if "detector_distance" in arrays else "?float64 n"
    yield "detector_distance", scores
    norms = {budget["norm"] for budget in (*settings["budgets"], *(own["budget"] for own in settings["columns"]))}
    for n in range(len(settings["columns"])):
        yield from {f"columns/{n}/predictions": "int n", f"columns/{n}/detector_distance": scores}.items()
        yield from ((f"columns/{n}/distance_{norm}", "float n") for norm in norms)
    if _numbered(arrays, "adaptive"):
        yield from {"adaptive/source_index": "int sample", "adaptive/undetected": "bool sample"}.items()


def _sweep(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    for n in range(len(settings["transforms"])):
        yield from ((f"{n}/{name}", "float64 _") for name in ("reference", "clean"))
        yield from ((f"{n}/{m}/distance", "float64 _") for m in range(len(settings["families"])))


_LAYOUTS: dict[str, Callable[[Mapping[str, Any], Arrays], Layouts]] = {
    "dataset": _dataset,
    "model": _model,
    "strategy": _strategy,
    "adversarial": _adversarial,
    "detector": _detector,
    "detections": _detections,
    "evaluation": _evaluation,
    "sweep": _sweep,
}
