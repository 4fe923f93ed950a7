"""The targets that an emulator executes."""

from dataclasses import dataclass

from sporeling.backends.cpu.target import GENERIC, NEON32, Target
from tests.cpu.emulation.bochs import Bochs
from tests.cpu.emulation.process import Emulator
from tests.cpu.emulation.qemu import Qemu
from tests.cpu.emulation.qemu32 import Qemu32


@dataclass(frozen=True, kw_only=True)
class EmulatedTarget(Target):
    emulator: type[Emulator]
    model: str  # the oldest processor that has the target's instructions, so that later ones are illegal


def _target(name, emulator, model):
    isa, *extensions = name.split("+")
    return EmulatedTarget(**vars(GENERIC.get(isa, NEON32).extended(*extensions)), emulator=emulator, model=model)


MACHINES = {
    name: _target(name, emulator, model)
    for name, emulator, model in [
        ("neon", Qemu, "cortex-a53"),
        ("neon+dotprod+fullfp16", Qemu, "neoverse-n1"),
        ("neon+dotprod+i8mm+bf16+fullfp16", Qemu, "max,sve=off,sme=off,pauth=off"),
        ("neon32", Qemu32, "cortex-a8"),
        ("neon32+fp16+hwdiv-arm", Qemu32, "cortex-a7"),
        ("avx512", Bochs, "corei7_skylake_x"),
        ("avx512+avx512vnni", Bochs, "corei7_icelake_u"),
    ]
}
