"""The cost of a checkpoint's index for Llama-3-8B with AdamW under fsdp. No tensor is written.

python -m benchmarks.checkpoint_index [RANKS]
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from unittest.mock import Mock

from shardfx.runtime.checkpoint import index, write
from shardfx.runtime.checkpoint.draft import Draft
from shardfx.runtime.checkpoint.storage import locate

_LAYER = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)] + [(4096,)] * 2
_SHAPES = [(128256, 4096)] * 2 + [(4096,)] + _LAYER * 32


def _write_list(draft: Draft, rank: int, ranks: int) -> None:
    rows = []
    for number, shape in enumerate(_SHAPES * 3):
        share = -(-shape[0] // ranks)
        count = max(0, min(share, shape[0] - rank * share))
        box = [rank * share, 0][: len(shape)], [count, *shape[1:]]
        chunk = [draft.file(rank, "distcp").name, number * 2**17, 2**17, 2**32 - number, *box]
        rows.append([["model", f"layers.{number}.weight"], "float32", shape, True, [chunk] * bool(count)])
    draft.file(rank, "json").write(json.dumps([rows, [], []]).encode())


def main(ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draft = Draft.begin(locate(folder))
        for rank in range(ranks):
            _write_list(draft, rank, ranks)
        start = time.process_time()
        write._commit(draft, Mock(size=ranks), write.Contents(check_copies=True), Mock())
        saved = time.process_time()
        items = index.decode(index.sealed_text(draft.folder), draft.folder)
        print(
            f"{sum(len(item.chunks) for item in items.values())} chunks, "
            f"{(draft.folder / index.INDEX_FILE).size() / 1e6:.0f} MB. CPU seconds: "
            f"{saved - start:.1f} on rank 0 to save, {time.process_time() - saved:.1f} on each rank to load."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 512)
