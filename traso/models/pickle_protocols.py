"""Checkpoints of any format and protocol, rewritten as all that torch's safe reader takes: archives in protocol 2.

Instructions are only exchanged for older ones. None is carried out here, so that reader still decides what may run.
"""

import pickle
import pickletools
import shutil
import struct
import zipfile
from typing import IO, Any

from torch.serialization import StorageType

# The magic number, the version, the system, the contents and the storages' keys. The storages' bytes follow.
LEGACY_PICKLES = 5
_LONGEST_NAME, _PIECE = 256, 1 << 20
_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
# No weight is kept in a set, so a list will do for one.
_OLDER = {"FRAME": b"", "EMPTY_SET": pickle.EMPTY_LIST, "ADDITEMS": pickle.APPENDS, "FROZENSET": pickle.TUPLE}


def rewrite_checkpoint(source: IO[bytes], target: IO[bytes], *, zipped: bool) -> None:
    """Copy what `torch.save` wrote, in either of its formats, to an archive with its pickle in protocol 2."""
    if not zipped:
        _archive_legacy(source, target)
        return
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            with old.open(name) as member, new.open(name, "w", force_zip64=True) as copy:
                if name.endswith("/data.pkl"):
                    copy.write(_in_protocol_2(member))
                else:
                    shutil.copyfileobj(member, copy)


def _archive_legacy(source: IO[bytes], target: IO[bytes]) -> None:
    """Give each storage a member of its own. In the file, each follows its number of elements."""
    *_, contents, listing = [_in_protocol_2(source) for _ in range(LEGACY_PICKLES)]
    contents, widths = _with_archive_ids(contents)
    keys = [value for _, value, _ in pickletools.genops(listing) if isinstance(value, str)]
    if sorted(keys) != sorted(widths):
        raise pickle.UnpicklingError("the storages are not those that the contents name")
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("archive/data.pkl", contents)
        archive.writestr("archive/version", "3")
        for key in keys:
            left = int.from_bytes(_exactly(source, 8), "little") * widths[key]
            with archive.open(f"archive/data/{key}", "w", force_zip64=True) as member:
                while left:
                    left -= member.write(_exactly(source, min(left, _PIECE)))


def _with_archive_ids(contents: bytes) -> tuple[bytes, dict[str, int]]:
    """The pickle with its storages named as in an archive, and the bytes of an element of each, by its key.

    A legacy name is ("storage", type, key, device, elements, None), and an archive's lacks the last.
    """
    seen: list[tuple[Any, Any]] = []  # each instruction's value, and its place
    memo: dict[Any, Any] = {}
    widths, pieces, start = {}, [], 0
    for opcode, value, place in pickletools.genops(contents):
        if opcode.name == "LONG_BINPUT":
            memo[value] = seen[-1][0]
            continue
        if opcode.name == "BINPERSID" and len(seen) > 7 and seen[-7][0] == "storage":
            (kind, _), (key, _), _, _, (_, last), _ = seen[-6:]
            name = kind.rpartition(" ")[2]
            widths[key] = 1 if name == "UntypedStorage" else StorageType(name).dtype.itemsize
            pieces.append(contents[start:last])
            start = last + len(pickle.NONE)
        seen.append((memo[value] if opcode.name == "LONG_BINGET" else value, place))
    return b"".join([*pieces, contents[start:]]), widths


def _exactly(file: IO[bytes], count: int) -> bytes:
    if len(piece := file.read(count)) < count:
        raise EOFError
    return piece


def _in_protocol_2(file: IO[bytes]) -> bytes:
    """The next pickle of the file."""
    start, instructions = file.tell(), list(pickletools.genops(file))
    ends = [place for _, _, place in instructions[1:]] + [file.tell()]
    file.seek(start)
    # Short texts stay as they are until the end, since STACK_GLOBAL takes the last two back as a name.
    written: list[bytes | str] = []
    memo: dict[int, bytes | str] = {}
    for (opcode, value, _), end in zip(instructions, ends, strict=True):
        name, original = opcode.name, file.read(int(end or 0) - file.tell())
        if name in _TEXTS:
            written.append(str(value) if len(str(value)) <= _LONGEST_NAME else _text(str(value)))
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            index: Any = len(memo) if value is None else value
            if isinstance(written[-1], str):
                memo[index] = written[-1]
            else:
                memo[index] = pickle.LONG_BINGET + struct.pack("<I", index)
                written.append(pickle.LONG_BINPUT + struct.pack("<I", index))
        elif name in ("BINGET", "LONG_BINGET"):
            written.append(memo[int(value or 0)])
        elif name == "STACK_GLOBAL":
            written[-2:] = [pickle.GLOBAL + "".join(f"{part!s}\n" for part in written[-2:]).encode()]
        elif name in _BYTES:
            text = _text(bytes(value or b"").decode("latin1")) + _text("latin1")
            written.append(pickle.GLOBAL + b"_codecs\nencode\n" + text + pickle.TUPLE2 + pickle.REDUCE)
        elif name in ("INT", "LONG"):
            written.append(pickle.dumps(value, 2)[2:-1])
        elif instruction := _OLDER.get(name, original):
            written.append(instruction)
    return b"".join(_text(part) if isinstance(part, str) else part for part in written)


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
