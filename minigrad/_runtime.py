"""Threads, devices and errors."""

from minigrad._C import OutOfMemoryError, TraceError, device, get_num_threads, set_num_threads

__all__ = ["OutOfMemoryError", "TraceError", "device", "get_num_threads", "set_num_threads"]
