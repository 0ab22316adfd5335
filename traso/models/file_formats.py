"""What a file that was given as weights is, by its contents, and what to do if it is no checkpoint."""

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
    # ModelProto's first field is its IR version, and its producer, opset or graph comes next.
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "is an ONNX model", _SAVE),
]
_OF_ARCHIVES = [
    (r"(^|/)model\.weights\.h5$", "is a Keras model", _SAVE),
    (
        r"^[^/]+/constants\.pkl$",
        "is a TorchScript program",
        "If you trust it, take its weights with a torch that still reads one, such as 2.14, "
        "by `torch.save(torch.jit.load({path}, 'cpu').state_dict(), 'weights.pt')`.",
    ),
    (
        r"^([^/]+/)?(archive_format|serialized_exported_program\.json)$",
        "is a program from torch.export",
        "If you trust it, take its weights by `torch.save(dict(torch.export.load({path}).state_dict), 'weights.pt')`.",
    ),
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
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"PK\x03\x04"):
        return _archive_format(path)
    if head[8:9] == b"{" and not any(head[4:8]):
        _check_safetensors_length(path)
        return "safetensors"
    if any(magic in head[:40] for magic in _LEGACY_MAGIC):
        _check_legacy_pickles(path)
        return "legacy"
    for signature, what, remedy in _FAILED_DOWNLOADS:
        if re.match(signature, head):
            raise InputError(f"{path} is not a whole checkpoint: it {what}. {remedy}")
    for signature, what, remedy in _OTHER_FORMATS:
        if re.match(signature, head):
            raise _refusal(path, what, remedy)
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if b'"weight_map"' in head:
        raise _refusal(
            path,
            "is the index of a checkpoint in several files",
            "Load the model, and save it in one with torch.save(model.state_dict(), FILE).",
        )
    if head.isascii() and b"\0" not in head:
        raise _refusal(path, f"is text, beginning {head[:40].decode()!r}", _SAVE)
    raise _refusal(path, "is neither a safetensors file nor one from torch.save", _SAVE)


def cut_off(path: Path) -> InputError:
    return InputError(f"{path} is not a whole checkpoint: it is cut off. Download, copy or save it again.")


def _archive_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        # An archive's table of contents is at its end.
        raise cut_off(path) from None
    for member, what, remedy in _OF_ARCHIVES:
        if any(re.search(member, name) for name in names):
            raise _refusal(path, what, remedy)
    if not any(re.fullmatch(r"[^/]+/data\.pkl", name) for name in names):
        raise _refusal(path, "is an archive", _UNPACK)
    return "zip"


def _check_legacy_pickles(path: Path) -> None:
    """Refuse a file that is cut off: one that ends within a name would seem to name an unknown function."""
    with path.open("rb") as file:
        try:
            for _ in range(LEGACY_PICKLES):
                deque(pickletools.genops(file), maxlen=0)
        except ValueError:
            if not file.read(1):
                raise cut_off(path) from None


def _check_safetensors_length(path: Path) -> None:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if (rest := path.stat().st_size - 8 - header_size) < 0:
            raise cut_off(path)
        header = json.loads(file.read(header_size))
    if any(entry["data_offsets"][1] > rest for name, entry in header.items() if name != "__metadata__"):
        raise cut_off(path)


def _refusal(path: Path, what: str, remedy: str) -> InputError:
    return InputError(f"{path} {what}, so it cannot be read as weights. {remedy.replace('{path}', repr(str(path)))}")
