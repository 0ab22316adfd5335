"""What a file that was given as weights or as a model is, by its contents, and what to do if it is neither."""

import json
import pickle
import pickletools
import re
import zipfile
from collections import deque
from pathlib import Path

from traso.errors import InputError
from traso.models.pickle_protocols import LEGACY_PICKLES

_HEAD = 1024
# What `torch.save` began a file with before it wrote archives, in binary and as protocol 1 has it.
_LEGACY_MAGIC = (pickle.dumps(0x1950A86A20F9469CFC6C, 2)[2:-1], str(0x1950A86A20F9469CFC6C).encode())
_SAVE = "Give the PyTorch model's weights, as torch.save(model.state_dict(), FILE) writes them."
_UNPACK = "Unpack it, and give the checkpoint that is inside."
# The start of a file, what it then is, and the remedy.
_FAILED_DOWNLOADS = [
    (rb"\Z", "is empty", "Download or save it again."),
    (rb"version https://git-lfs", "is a Git LFS pointer", "Fetch the file itself with `git lfs pull`."),
    (rb"(\.\./)*(\.git)?/annex/objects/", "is a git-annex pointer", "Fetch the file itself with `git annex get`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)",
        "is a web page, which a server sent in place of the file",
        "Open the link in a browser, sign in if it asks, and download the file itself.",
    ),
]
_OTHER_FORMATS = [
    (rb"\x89HDF", "is an HDF5 file, as Keras writes", f"{_SAVE} A model artifact is given in place of the model."),
    (rb"(?s)....TFL3", "is a TensorFlow Lite model", _SAVE),
    (rb"GGUF", "is a GGUF model", _SAVE),
    (rb"\x93NUMPY", "is one NumPy array", _SAVE),
    (rb"(?s)\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar", "is an archive", _UNPACK),
]
# ModelProto's first field is its IR version, and its producer, opset or graph comes next.
_ONNX = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"
_PROGRAMS = {
    "torchscript": r"^[^/]+/constants\.pkl$",
    "pt2": r"^([^/]+/)?(archive_format|serialized_exported_program\.json)$",
}
# Of each format of a whole model: what it is, and the ending that suits it.
_MODELS = {
    "onnx": ("an ONNX model", ".onnx"),
    "pt2": ("a program from torch.export", ".pt2"),
    "torchscript": ("a TorchScript program", ".pt"),
}
# The formats that a file with each of these endings may have. Under any other, nobody expects a file to run code.
MODEL_SUFFIXES: dict[str, tuple[str, ...]] = {".onnx": ("onnx",), ".pt2": ("pt2",)}
MODEL_SUFFIXES |= dict.fromkeys((".pt", ".pth", ".ts", ".jit", ".ptl", ".torchscript"), tuple(_PROGRAMS))
_OF_ARCHIVES = [
    (r"(^|/)model\.weights\.h5$", "is a Keras model", _SAVE),
    (
        r"^[^/]+\.npy$",
        "holds NumPy arrays",
        "If they are a state dict, save them with "
        "`torch.save({k: torch.tensor(v) for k, v in numpy.load({path}).items()}, 'weights.pt')`.",
    ),
]


def checkpoint_format(path: Path) -> str:
    """Name the format: "safetensors", torch's "zip" or "legacy", or "pickle". Others are refused as what they are."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the checkpoint file, such as a .safetensors or .pt file in it.")
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if (kind := _format(path, "checkpoint")) in _MODELS:
        remedy = "Give it as the model, with no --weights: traso import-model {path}"
        raise _refusal(path, f"is {_MODELS[kind][0]}", remedy, "checkpoint")
    return kind


def model_format(path: Path) -> str:
    """Name the format: "onnx", "pt2" or "torchscript". Others are refused, and so is one that the name belies."""
    if not path.is_file():
        problem = "is a folder with no config.json" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Give a model's file, or the folder that save_pretrained() wrote.")
    if (kind := _format(path, "model")) not in _MODELS:
        what = "a pickle" if kind == "pickle" else "a checkpoint"
        raise InputError(
            f"{path} is {what}, and no model by itself. "
            f"Import it first: traso import-model ARCHITECTURE --weights {path}"
        )
    if kind not in MODEL_SUFFIXES.get(path.suffix.lower(), ("onnx",)):
        what, ending = _MODELS[kind]
        condition = "Such a file can run any code. If you trust it, rename" if kind in _PROGRAMS else "Rename"
        raise InputError(f"{path} is {what}, despite its name. {condition} it to end in {ending}.")
    return kind


def _format(path: Path, wanted: str) -> str:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"PK\x03\x04"):
        return _archive_format(path, wanted)
    if head[8:9] == b"{" and not any(head[4:8]):
        _check_safetensors_length(path, wanted)
        return "safetensors"
    if any(magic in head[:40] for magic in _LEGACY_MAGIC):
        _check_legacy_pickles(path, wanted)
        return "legacy"
    if re.match(_ONNX, head):
        return "onnx"
    for signature, what, remedy in _FAILED_DOWNLOADS:
        if re.match(signature, head):
            raise InputError(f"{path} is not a whole {wanted}: it {what}. {remedy}")
    for signature, what, remedy in _OTHER_FORMATS:
        if re.match(signature, head):
            raise _refusal(path, what, remedy, wanted)
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if b'"weight_map"' in head:
        raise _refusal(
            path,
            "is the index of a checkpoint in several files",
            "Load the model, and save it in one with torch.save(model.state_dict(), FILE).",
            wanted,
        )
    if head.isascii() and b"\0" not in head:
        raise _refusal(path, f"is text, beginning {head[:40].decode()!r}", _SAVE, wanted)
    known = "a safetensors file nor one from torch.save" if wanted == "checkpoint" else "ONNX nor a program of torch"
    raise _refusal(path, f"is neither {known}", _SAVE, wanted)


def cut_off(path: Path, wanted: str = "checkpoint") -> InputError:
    return InputError(f"{path} is not a whole {wanted}: it is cut off. Download, copy or save it again.")


def _archive_format(path: Path, wanted: str) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            # What is left of a file can end with the contents of an archive that lies within it.
            if min((member.header_offset for member in archive.infolist()), default=0) > 0:
                raise zipfile.BadZipFile
    except zipfile.BadZipFile:
        # An archive's table of contents is at its end.
        raise cut_off(path, wanted) from None
    for kind, member in _PROGRAMS.items():
        if any(re.search(member, name) for name in names):
            return kind
    for member, what, remedy in _OF_ARCHIVES:
        if any(re.search(member, name) for name in names):
            raise _refusal(path, what, remedy, wanted)
    if not any(re.fullmatch(r"[^/]+/data\.pkl", name) for name in names):
        raise _refusal(path, "is an archive", _UNPACK, wanted)
    return "zip"


def _check_legacy_pickles(path: Path, wanted: str) -> None:
    """Refuse a file that is cut off: one that ends within a name would seem to name an unknown function."""
    with path.open("rb") as file:
        try:
            for _ in range(LEGACY_PICKLES):
                deque(pickletools.genops(file), maxlen=0)
        except ValueError:
            if not file.read(1):
                raise cut_off(path, wanted) from None


def _check_safetensors_length(path: Path, wanted: str) -> None:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if (rest := path.stat().st_size - 8 - header_size) < 0:
            raise cut_off(path, wanted)
        header = json.loads(file.read(header_size))
    if any(entry["data_offsets"][1] > rest for name, entry in header.items() if name != "__metadata__"):
        raise cut_off(path, wanted)


def _refusal(path: Path, what: str, remedy: str, wanted: str) -> InputError:
    if wanted == "model" and remedy.startswith(_SAVE):
        remedy = "Give an ONNX, TorchScript or torch.export file."
    role, remedy = "a model" if wanted == "model" else "weights", remedy.replace("{path}", repr(str(path)))
    return InputError(f"{path} {what}, so it cannot be read as {role}. {remedy}")
