"""Error messages, which generated code writes without the C library."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.aot import interface
from sporeling.aot.interface import MESSAGE_BYTES, Context
from sporeling.backends.cpu.ir import Function, Index, Pointer, Val, linkage
from sporeling.backends.cpu.ir.system import BYTE, Subroutine
from sporeling.graph.types import INT32, INT64

ASSUMPTION_FAILED = 9  # a status that the caller never sees

_NUMBERS, _NAME = "\1\2\3", "\4"  # what stands for them in a template
_STATUSES = {"InputError": interface.BAD_INPUT, "RunError": interface.RUN_FAILED, "AssumptionFailed": ASSUMPTION_FAILED}
_OPENINGS = {
    "InputError": "the model cannot take inputs of these shapes: ",
    "AssumptionFailed": "if a session takes these inputs, the model must be compiled with their shapes fixed: ",
}


def fail_if(
    condition: Val | bool, context: Context, status: int, template: str, *numbers: Index, name: Index = 0
) -> None:
    """Leave the function with `status`. The template may show `numbers` as {0} to {2}, and a C string as {name}."""
    f = context.start.function
    with f.when(condition):
        text = linkage.text(f, template.format(*_NUMBERS, name=_NAME))
        say(context.message, text, name, *numbers, *[0] * (len(_NUMBERS) - len(numbers)))
        f.leave(f.index(status))


def report(context: Context, failures: Sequence[tuple[str, str, str]], number: Val, first: Val, second: Val) -> Val:
    """Write the message of one of the driver's `failures`, and give its status."""
    f, plain = number.function, dict.fromkeys(range(5), " ")
    entries = [
        chr(_STATUSES[kind]) + (_OPENINGS.get(kind, "") + text).translate(plain) + template.format(*_NUMBERS) + "\0"
        for kind, text, template in failures
    ]
    distinct = {entry: entry.encode(errors="backslashreplace") for entry in entries}
    starts, size = {}, 0
    for entry, encoded in distinct.items():
        starts[entry], size = size, size + len(encoded)
    table = linkage.data(f, b"".join(starts[entry].to_bytes(4, "little") for entry in entries)).of(INT32)
    found = linkage.data(f, b"".join(distinct.values())) + table.load(number).to(INT64)
    say(context.message, found + 1, 0, first, second, 0)
    return found.load().to(INT64)


@Subroutine
def say(f: Function, message: Pointer, template: Pointer, name: Val, first: Val, second: Val, third: Val) -> None:
    """As much of it as fits."""
    length, unread = f.variable(f.index(0)), f.variable(template.of(BYTE))

    def append(character: Val) -> None:
        with f.when(length.value < MESSAGE_BYTES - 1):
            message.of(BYTE).store(character, length.value)
            length.value += 1

    with f.forever() as leave_if:
        character = unread.value.load()
        unread.value += 1
        leave_if(character.eq(0))
        for is_plain in f.either(character > ord(_NAME)):
            if is_plain:
                append(character)
                continue
            number = f.select(character.eq(1), first, f.select(character.eq(2), second, third))
            rest = f.variable(f.select(character.eq(ord(_NAME)), f.as_pointer(name, BYTE), _decimal(number)))
            with f.forever() as finish_if:
                finish_if(rest.value.load().eq(0))
                append(rest.value.load())
                rest.value += 1
    message.of(BYTE).store(f.constant(0, BYTE), length.value)


def _decimal(number: Val) -> Pointer:
    f = number.function
    start, rest = f.variable(f.stack(24, BYTE) + 23), f.variable(f.select(number < 0, -number, number))

    def prepend(character: Val) -> None:
        start.value += -1
        start.value.store(character.to(BYTE))

    start.value.store(f.constant(0, BYTE))
    with f.forever() as leave_if:
        prepend(rest.value % 10 + ord("0"))
        rest.value //= 10
        leave_if(rest.value.eq(0))
    with f.when(number < 0):
        prepend(f.index(ord("-")))
    return start.value
