"""Order a pass's own work across CUDA streams.

Autograd runs a node, and so its hooks, on the stream of its forward operation. Forms and queued
gradients outlive the hook that made them, and may be read in a hook on another stream.
"""

from __future__ import annotations

import threading

import torch

from bpext.core import torch_api


class StreamLock:
    """A lock that also orders the streams that it is held on. With one stream it adds a lookup."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._seen: list[torch.cuda.Stream] = []
        self._last: object = None

    def __enter__(self) -> None:
        key = torch_api.cuda_stream_key()
        self._lock.acquire()
        if key == self._last:
            return
        try:
            current = torch.cuda.current_stream()
            for stream in self._seen[-1:]:
                current.wait_stream(stream)
        except BaseException:
            self._lock.release()
            raise
        self._seen = [*(stream for stream in self._seen if stream != current), current]
        self._last = key

    def __exit__(self, *exception: object) -> None:
        # Memory that this work has freed goes back to the stream that allocated it.
        try:
            for stream in self._seen[:-1]:
                stream.wait_stream(self._seen[-1])
        finally:
            self._lock.release()
