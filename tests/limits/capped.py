"""Calls a function in a process that has 4 GB of address space and 30 s of processor time."""

import os
import resource

import psutil

import sporeling.backends.cpu.backend
import sporeling.session.build  # noqa: F401  (imported once, and not in each process)
from fuzz.supervisor import Fault, Supervisor


def capped(function, *arguments):
    def within_caps():
        os.environ["SPORELING_CACHE"] = os.devnull
        inherited = psutil.Process().memory_info().vms  # other tests have loaded large libraries
        resource.setrlimit(resource.RLIMIT_AS, (inherited + 3_500_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        return function(*arguments)

    with Supervisor(within_caps, patience=600) as supervisor:
        result = supervisor()
    assert not isinstance(result, Fault), f"{result.kind}: {result.detail}"
    return result
