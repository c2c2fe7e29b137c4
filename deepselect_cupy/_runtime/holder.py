"""Keeps other libraries' memory alive while kernels use it."""

import queue
import threading
from typing import Any

from .cuda import driver


class Holder:
    """Its thread is a daemon: unlike an executor's, it still serves once the main one returns."""

    def __init__(self, context: int) -> None:
        self._context, self._started = context, threading.Lock()
        self._held: queue.SimpleQueue[tuple[object, Any]] = queue.SimpleQueue()

    def hold(self, memory: object, event: Any) -> None:
        """Until the event has happened. It then destroys the event."""
        self._held.put((memory, event))
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="deepselect_cupy", daemon=True).start()

    def _serve(self) -> None:
        driver.cuCtxSetCurrent(self._context)
        # Otherwise this thread's waits would break a graph capture in any other.
        driver.cuThreadExchangeStreamCaptureMode(
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        while True:
            memory, event = self._held.get()
            driver.cuEventSynchronize(event)
            driver.cuEventDestroy(event)
            del memory
