"""Results that come block by block."""

from collections.abc import Iterable, Mapping

from torch import Tensor


class Collected(dict[str, Tensor]):
    """Arrays of so many rows, made at the first block and filled in turn.

    A list of the blocks' own small tensors would pin the heap between their large ones, and memory would then grow by
    a few copies of every image.
    """

    def __init__(self, count: int, blocks: Iterable[Mapping[str, Tensor]] = ()) -> None:
        super().__init__()
        self._count, self._filled = count, 0
        for block in blocks:
            self.add(block)

    def add(self, block: Mapping[str, Tensor]) -> None:
        for key, rows in block.items():
            if key not in self:
                self[key] = rows.new_empty(self._count, *rows.shape[1:])
            self[key][self._filled : self._filled + len(rows)] = rows
        self._filled += len(rows)
