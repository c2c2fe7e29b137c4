"""The draw, as an epilogue of the selection."""

from collections.abc import Iterator

from .._topk import plan

DRAW = plan.Epilogue("sample/draw.cu")
# For rows that may draw from more than is sorted: MassMemory in sample/whole_row.cuh.
DRAW_BEYOND = DRAW._replace(shared_bytes=2 * 256 * 16 * 4, peer_bytes=256 * 8)


def kernels() -> Iterator[plan.SelectKernel]:
    return plan.specialisations(DRAW.source, by_rank=(True,), nan_last=(False,))
