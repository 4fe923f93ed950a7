"""What a MindSpore Lite configuration means to a session. Every entry has an effect, or gets a warning."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sporeling.errors import InputError
from sporeling.session.config_file import Entries, Entry, entries_of_dict, entries_of_file, unquoted
from sporeling.session.lite_names import by_own_names
from sporeling.session.precision import Precision, meant_by

if TYPE_CHECKING:
    from sporeling.session import Session
    from sporeling.session.source import ModelSource

T = TypeVar("T")
Shape = tuple[int, ...]

_POOL = "shared_thread_pool"
_KEYS = {
    "execution_plan": (),
    "model_file": ("mindir_path",),
    "weight": ("weight_path",),
    "common_context": ("model_cache_dir",),
    "gpu_context": ("input_shape",),
    _POOL: ("enable_shared_thread_pool", "thread_num_limit_per_worker", "thread_num_remaining_per_worker"),
}
_WITHOUT_EFFECT = {  # by a pattern for "section key"
    "gpu_context (dynamic|opt)_dims": "one program serves every size of a free dimension",
    "gpu_context precision_mode": "it is for TensorRT; set the precision of the session or the context",
    "ms_cache .*": "it is for TensorRT's caches; [common_context] model_cache_dir moves Sporeling's",
    r"(ascend_context|(ge|acl|aoe)_\w*options?) .*": "it is for Ascend devices, which Sporeling does not use",
    "build_session obf_ratio": "Sporeling cannot run obfuscated models",
    r"(lite_)?inner_\w+ .*": "it is internal to MindSpore Lite; sessions of one model share their weights anyway",
}
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Pool(NamedTuple):
    """How the workers of a runner lend each other their cores."""

    is_shared: bool
    most_threads: int | None  # of one run
    kept_threads: int  # those that an idle worker does not lend
    entries: tuple[Entry, ...]

    def most_of(self, own: int, available: int) -> int:
        """The threads of one run, for a worker that has `own`, and could have as many as are `available`."""
        if not self.is_shared:
            return own
        if available <= own:
            self.entries[0].ignore("this runner has no cores to lend")
        if self.most_threads is not None and self.most_threads < own:
            self.entries[1].ignore(f"each worker has {own} threads of its own")
        return min(available, self.most_threads or available)


class Config(NamedTuple):
    precisions: tuple[tuple[Entry, str], ...] = ()
    weights: tuple[Entry, str] | None = None  # a path in the folder that external weights are looked for in
    cache_folder: tuple[Entry, str] | None = None
    shapes: tuple[Entry, Mapping[str, Shape]] | None = None
    pool: Pool | None = None
    is_new: bool = True

    def again(self) -> Config:
        """For another session of the same model, which has shapes of its own and needs no warnings."""
        return self._replace(is_new=False)

    def to_record(self) -> dict[str, Any]:
        """What a pickled session needs of it, as plain data."""
        paths = {name: pair[1] for name in ("weights", "cache_folder") if (pair := getattr(self, name))}
        return {"precisions": [(entry.key, word) for entry, word in self.precisions], **paths}

    @staticmethod
    def from_record(record: dict[str, Any]) -> Config:
        precisions = tuple((Entry("execution_plan", name, word, ""), word) for name, word in record["precisions"])
        paths = (record.get(name) and (Entry("", name, "", ""), record[name]) for name in ("weights", "cache_folder"))
        return Config(precisions, *paths, is_new=False)  # type: ignore[arg-type,misc]

    def locate(self, source: ModelSource) -> None:
        if self.weights:
            source.home, source.fetch = self.weights[1], None
        if self.cache_folder:
            source.cache_folder = self.cache_folder[1]

    def hinting(self, precision: Precision) -> Precision:
        return precision._replace(hints=tuple((entry.key, word) for entry, word in self.precisions))

    def finish(self, session: Session) -> None:
        """Give the inputs their shapes, and tell of the entries that came to nothing in this model."""
        if not self.is_new:
            return
        if self.shapes:
            entry, shapes = self.shapes
            try:
                session.resize(by_own_names(session, shapes))
            except InputError as error:
                raise InputError(entry.remark(f"does not fit: {error}")) from None
        if self.weights and not session._planner.outline.files:
            self.weights[0].ignore("the model holds all its weights itself")
        for entry in self.pool.entries if self.pool else ():
            entry.ignore("only a runner has workers")
        if self.precisions:
            self._check_precisions(session)

    def _check_precisions(self, session: Session) -> None:
        steps: dict[str, list[Any]] = {}
        for step in session.plan.steps:
            steps.setdefault(step.name, []).append(step)
        for entry, word in self.precisions:
            if (name := meant_by(entry.key, steps)) is None:
                entry.ignore(f"no node of this name has a step of its own{_suggestion(entry.key, list(steps))}")
            elif all(step.precision != word for step in steps[name]):
                step = steps[name][-1]
                entry.ignore(f"the node runs in {step.precision}" + f" ({step.reason})" * bool(step.reason))


def load_config(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Mapping[str, str]] | None = None, label: str = ""
) -> Config:
    """`overrides` come before the file's entries, and messages call them `label`."""
    entries = ({} if path is None else entries_of_file(path)) | entries_of_dict(overrides or {}, label)
    config = Config(
        tuple(_precisions(entries)),
        _weights(entries),
        _take(entries, "common_context", "model_cache_dir", _cache_folder),
        _take(entries, "gpu_context", "input_shape", _shapes),
        _pool(entries),
    )
    for entry in entries.values():
        entry.ignore(_why_unused(entry))
    return config


def named_shapes(text: str) -> dict[str, Shape]:
    """Reads `a:1,32;b:[1,-1]`."""
    shapes: dict[str, Shape] = {}
    for part in filter(str.strip, text.split(";")):
        name, _, sizes = part.rpartition(":")
        if not (name := name.strip()) or name in shapes:
            raise ValueError(f"expected each input once, as in 'a:1,32;b:1,8', got {text!r}")
        shapes[name] = whole_numbers(sizes)
    return shapes


def whole_numbers(text: str) -> Shape:
    if not re.fullmatch(r"\[?(\s*-?[0-9]{1,15}\s*(,\s*-?[0-9]{1,15}\s*)*)?\]?", text.strip()):
        raise ValueError(f"expected whole numbers with commas between them, got {text!r}")
    return tuple(map(int, re.findall(r"-?\d+", text)))


def at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch("[-+]?[0-9]{1,9}", text) or int(text) < least:
            raise ValueError(f"expected a whole number of at least {least}, got {text!r}")
        return int(text)

    return read


def truth(text: str) -> bool:
    if (word := text.lower()) not in _TRUTHS:
        raise ValueError(f"expected true or false, got {text!r}")
    return _TRUTHS[word]


def _take(entries: Entries, section: str, key: str, read: Callable[[str], T]) -> tuple[Entry, T] | None:
    if (entry := entries.pop((section, key), None)) is None:
        return None
    try:
        return entry, read(entry.value)
    except ValueError as error:
        entry.ignore(str(error))
        return None


def _bare(read: Callable[[str], T]) -> Callable[[str], T]:
    """For a word or a number, in which a comment's mark can mean nothing else."""
    return lambda text: read(unquoted(re.sub(r"(#|;|//).*", "", text)).strip())


def _precisions(entries: Entries) -> Iterator[tuple[Entry, str]]:
    def read(text: str) -> str:
        if not (found := re.fullmatch(r"data_type\s*:\s*float(16|32)", text, re.IGNORECASE)):
            raise ValueError(f"expected data_type:float16 or data_type:float32, got {text!r}")
        return f"fp{found[1]}"

    keys = [key for section, key in entries if section == "execution_plan"]
    return filter(None, [_take(entries, "execution_plan", key, _bare(read)) for key in keys])


def _shapes(text: str) -> dict[str, Shape]:
    """A semicolon parts two inputs here, and starts no comment."""
    if not (shapes := named_shapes(unquoted(re.sub(r"\s#.*", "", text)))):
        raise ValueError("it names no input")
    return shapes


def _path(text: str) -> str:
    quoted = re.fullmatch(r"""("[^"]*"|'[^']*')\s*([#;].*)?""", text)
    path = os.path.expanduser(unquoted(quoted[1] if quoted else text))
    if not path:
        raise ValueError("the path is empty")
    if not os.path.exists(path):
        if not quoted and re.search(r"\s([#;]|//)|;$", path):
            raise ValueError(f"{text!r} may be a path, or a path and a comment; put the path in quotes")
        if os.sep == "/" and "\\" in path:
            raise ValueError(f"{text!r} is a Windows path")
    return os.path.join(os.getcwd(), path)


def _cache_folder(text: str) -> str:
    folder = _path(text)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {folder!r}: {error.strerror}") from None
    if not os.access(folder, os.W_OK) and not os.path.isdir(os.path.join(folder, "plans")):
        raise ValueError(f"the folder {folder!r} cannot be written")
    return folder


def _weights(entries: Entries) -> tuple[Entry, str] | None:
    def read(text: str) -> str:
        path = _path(text)
        if not os.path.isdir(os.path.dirname(path)):
            raise ValueError(f"there is no folder {os.path.dirname(path)!r}")
        return os.path.join(path, "model") if os.path.isdir(path) else path

    first, second = _take(entries, "model_file", "mindir_path", read), _take(entries, "weight", "weight_path", read)
    if first and second and os.path.dirname(first[1]) != os.path.dirname(second[1]):
        second[0].ignore(f"mindir_path ({first[0].place}) names another folder, and that counts")
    return first or second


def _pool(entries: Entries) -> Pool | None:
    switch_key, most_key, kept_key = _KEYS[_POOL]
    if not (switch := _take(entries, _POOL, switch_key, _bare(truth))):
        return None
    if not switch[1]:
        return Pool(False, None, 0, switch[:1])
    most = _take(entries, _POOL, most_key, _bare(at_least(1)))
    kept = _take(entries, _POOL, kept_key, _bare(at_least(0)))
    taken = tuple(pair[0] for pair in (switch, most, kept) if pair)
    return Pool(True, most[1] if most else None, kept[1] if kept else 0, taken)


def _why_unused(entry: Entry) -> str:
    for pattern, reason in _WITHOUT_EFFECT.items():
        if re.fullmatch(pattern, f"{entry.section} {entry.key}"):
            return reason
    if entry.section not in _KEYS:
        return f"the section is unknown{_suggestion(entry.section, list(_KEYS))}"
    if entry.key not in _KEYS[entry.section]:
        return f"the key is unknown{_suggestion(entry.key, list(_KEYS[entry.section]))}"
    return "it needs enable_shared_thread_pool=true"


def _suggestion(given: str, known: list[str]) -> str:
    return "".join(f"; did you mean {name!r}?" for name in get_close_matches(given, known, 1))
