"""What the commands print. Names come from files, so nothing is read as markup, and no control character gets out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sporeling.errors import abridged

_WIDTH_IN_A_PIPE = 240
_MOST_NAMES = 4


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    _console(stderr=True).print(Text(printable(text), "dim"), soft_wrap=True)


def complain(error: Exception) -> None:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    line = printable(" ".join(part.strip() for part in message.splitlines()) or "out of memory")
    _console(stderr=True).print(Text.assemble(("error: ", "bold red"), line), soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" has its column aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    say()
    _console().print(table)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 1}f} {unit}"


def quantity(amount: float, unit: str) -> str:
    scale, prefix = next(
        (s, p) for s, p in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if amount >= s or not p
    )
    return f"{amount / scale:.{1 if prefix else 0}f} {prefix}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str]) -> str:
    return abridged(names, _MOST_NAMES)


@contextmanager
def showing_progress() -> Iterator[None]:
    """On a terminal, a line that follows any compiling done inside, and then goes away."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield
        return
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TimeElapsedColumn

    from sporeling.session.variant import reporter

    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True)
    task = progress.add_task("", total=None)

    def report(doing: str, done: int, total: int) -> None:
        progress.update(task, description=doing, completed=done, total=total or 1)
        progress.start()

    token = reporter.set(report)
    try:
        yield
    finally:
        reporter.reset(token)
        if progress.live.is_started:
            progress.stop()


@contextmanager
def showing_stages() -> Iterator[Callable[[str, int, int], None]]:
    """For long work, which reports its own stages: a bar on a terminal, and elsewhere a line for each."""
    from sporeling.session.variant import reporter

    seen: set[str] = set()

    def log(doing: str, done: int, total: int) -> None:
        if doing not in seen:
            seen.add(doing)
            note(doing)

    with showing_progress():
        report = reporter.get() if _console(stderr=True).is_terminal else log
        token = reporter.set(lambda doing, done, total: None)  # each of its many compiles would take the bar
        try:
            yield report
        finally:
            reporter.reset(token)


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    return console


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
