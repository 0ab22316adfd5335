"""Checkpoints of any pickle protocol, rewritten in protocol 2, the only one that torch's safe reader takes.

Instructions are only exchanged for older ones. None is carried out here, so that reader still decides what may run.
"""

import pickle
import pickletools
import shutil
import struct
import zipfile
from typing import IO, Any

# The magic number, the version, the system, the contents and the storages' keys. The storages' bytes follow.
LEGACY_PICKLES = 5
_LONGEST_NAME = 256
_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
# No weight is kept in a set, so a list will do for one.
_OLDER = {"FRAME": b"", "EMPTY_SET": pickle.EMPTY_LIST, "ADDITEMS": pickle.APPENDS, "FROZENSET": pickle.TUPLE}


def rewrite_checkpoint(source: IO[bytes], target: IO[bytes], *, zipped: bool) -> None:
    """Copy what `torch.save` wrote, in either of its formats, with its pickles in protocol 2."""
    if not zipped:
        target.writelines(_in_protocol_2(source) for _ in range(LEGACY_PICKLES))
        shutil.copyfileobj(source, target)
        return
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            with old.open(name) as member, new.open(name, "w", force_zip64=True) as copy:
                if name.endswith("/data.pkl"):
                    copy.write(_in_protocol_2(member))
                else:
                    shutil.copyfileobj(member, copy)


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
