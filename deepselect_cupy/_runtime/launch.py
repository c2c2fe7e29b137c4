"""What a planner needs to know of a GPU, and what it decides."""

from typing import NamedTuple

from .sources import Kernel

VECTOR_BYTES = 16


class Limits(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    max_cluster: int  # 1 without clusters


H100 = Limits(90, 132, 232448, 16)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1

    def __str__(self) -> str:
        constants = " ".join(f"{name}={value}" for name, value in self.kernel.constants().items())
        return (
            f"{self.kernel.source}: {self.blocks} blocks of {self.threads} threads, in clusters of "
            f"{self.cluster}, {self.shared_bytes} bytes of shared memory ({constants})"
        )
