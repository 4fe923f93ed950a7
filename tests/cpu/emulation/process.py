"""Calls into an emulator, and back."""

import atexit
import gc
import subprocess
import threading
from abc import ABC, abstractmethod
from contextlib import contextmanager
from subprocess import PIPE

import numpy as np

from sporeling.backends.cpu.toolchain.link import link
from tests.cpu.emulation.memory import shared_file

# A message in either direction is a function and its arguments, or `RETURN` and a result.
RETURN, ARGUMENTS = 0, 6
CALLBACKS = 8  # the emulator names them by their place plus one


class Emulator(ABC):
    callbacks: list[int]  # their addresses
    link = staticmethod(link)

    def __init__(self, command, **options):
        self._process = subprocess.Popen(command, 0, stdin=PIPE, stdout=PIPE, pass_fds=[shared_file()], **options)
        self._lock = threading.RLock()
        atexit.register(self.close)

    @property
    def is_alive(self):
        return self._process.poll() is None

    def close(self):
        with self._process:
            self._process.kill()

    def call(self, function, *arguments, handlers=()):
        """Arguments are integers or shared arrays. `handlers[i]` answers the calls of `callbacks[i]` meanwhile."""
        address = self.address_of(function) if isinstance(function, str) else function
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        with self._undisturbed():
            message = self._exchange(address, *words)
            while message[0] != RETURN:
                message = self._exchange(RETURN, handlers[message[0] - 1](*message[1:]) or 0)
        return message[1]

    def after_pointer(self, number):
        """The arguments that pass an int64 as the second parameter."""
        return (number,)

    @contextmanager
    def _undisturbed(self):
        """A state that dies makes a call of its own, from any thread, which must not cut into this one."""
        with self._lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            except BaseException:
                self.close()  # it waits for an answer that will never come
                raise
            finally:
                if was_collecting:
                    gc.enable()

    @abstractmethod
    def address_of(self, name):
        """Of a function of the C library."""

    @abstractmethod
    def load(self, blob):
        """The address of an executable copy."""

    @abstractmethod
    def _exchange(self, *words):
        """Send a message, and wait for the next."""
