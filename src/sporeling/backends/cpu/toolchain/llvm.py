"""From LLVM's text to an object file. As a script it serves requests over its pipes, and imports nothing of ours."""

from __future__ import annotations

import marshal
import sys
from functools import cache
from typing import Any

from llvmlite import binding

# Generators write code that is tiled, unrolled and vectorised already, so it needs little more than tidying.
_PASSES = ("always_inliner", "sroa", "instruction_combine", "simplify_cfg")


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, 2, "pic", "small")


def optimised(text: str, triple: str, cpu: str, features: str) -> tuple[Any, Any]:
    """The machine, and the module that is ready for it."""
    machine = _machine(triple, cpu, features)
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{triple}"\n'
    module = binding.parse_assembly(header + text, binding.create_context())
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine, module


def compile_object(text: str, triple: str, cpu: str, features: str) -> bytes:
    machine, module = optimised(text, triple, cpu, features)
    return machine.emit_object(module)


def _reply(data: bytes) -> None:
    marshal.dump(data, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    _reply(b"")  # ready
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        _reply(compile_object(*marshal.load(requests)))
