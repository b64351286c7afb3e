"""Damages valid files, and reads them in a child process that has caps on its memory and time.

A valid example maps each file's name to what it holds: containers, numbers, text and tensors. An edit changes that
structure before it is written, and a scratch changes the bytes afterwards.
"""

import io
import json
import os
import pickle
import re
import resource
import shutil
import signal
import struct
import tempfile
import traceback
import warnings
from collections import Counter
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from runtime import IngotError

LONG_RUN = int(os.environ.get("INGOT_TEST_FUZZ_EXAMPLES", 0))
MOST_MEMORY, MOST_SECONDS = 2**29, 10  # Bytes beyond what the process had, and processor time for one example.
LONGEST_REFUSAL = 1100
GONE = object()  # As a value, it removes the entry.


def raw(text):
    """Goes into a JSON or YAML file unquoted."""
    return f"RAW{text.encode().hex()}RAW"


ODD = {
    **{repr(each): each for each in (None, True, False, 0, 1, -1, 2, 3, 64, 0.5, -0.0, 1e-320, 1e-9, 1e38, 1e308)},
    **{repr(each): each for each in (2**16, 2**20, 2**31, 2**40, 2**63, 2**64 - 1, -(2**63))},
    **{each: float(each) for each in ("nan", "inf", "-inf")},
    **{repr(each): each for each in ("", " ", "1", "é🦙", "\0", "\ud800", "a\nb", "..", "/", "~nobody0/x", "(", "{{")},
    **{repr(each): each for each in ([], {}, [[]], [None], [1, 2], ["a"], {"a": 1}, {"a": {}})},
    "400 digits": 10**400,
    "5000 digits": raw("9" * 5000),
    "long text": "x" * 5000,
    "long list": [7] * 2000,
    **{f"{depth} deep": raw("[" * depth + "]" * depth) for depth in (300, 900, 5000)},
}
_NEAR_NUMBER = [lambda x: x + 1, lambda x: x - 1, lambda x: x * 2, lambda x: type(x)(x / 2), lambda x: -x, float, str]
_NEAR_TEXT = [lambda x: x + "é", lambda x: x[:-1], str.upper, lambda x: x.replace("0", "1"), lambda x: x + "y" * 5000]
_NEAR_LIST = [lambda x: x[:-1], lambda x: x * 2, lambda x: x[::-1], lambda x: [x], lambda x: dict(enumerate(x))]
_TYPES = "float64 float16 bfloat16 float8_e4m3fn complex64 int64 int32 uint32 int8 uint8 bool"
_NEAR_TENSOR = [
    *(lambda x, kind=kind: x.to(getattr(torch, kind)) for kind in _TYPES.split()),
    *(lambda x, value=value: torch.full_like(x, value) for value in (0, 1, 100, 6e4, torch.nan, torch.inf)),
    *(lambda x, size=size: x.new_empty(size) for size in [(0,), (2**40, 0), (0, 2**40), (2**40, 0, 0)]),
    *(lambda x, size=size: x.flatten()[0].expand(size) for size in [(), (2**36,), (2**18, 2**18), (2**30, 1)]),
    *(lambda x: x[:-1], lambda x: x[..., :-1], lambda x: x[:1], lambda x: x[None], lambda x: x.flip(0), torch.flatten),
    *(lambda x: torch.cat([x, x]), lambda x: torch.cat([x, x], -1), lambda x: x.mT, lambda x: x.mT.contiguous().mT),
    *(lambda x: x.to("meta"), lambda x: x.to_sparse(), torch.nn.Parameter, torch.neg, lambda x: x.tolist()),
]
_WORDS = [struct.pack("<I", each) for each in (0, 1, 9, 2**16, 2**31 - 1, 2**32 - 1)]
_WORDS += [struct.pack("<Q", each) for each in (2**32, 2**40, 2**63, 2**64 - 1)]
_WORDS += [each.encode() for each in (*'019-.,:"[]{}&*!\\\n ', "e99", "9" * 12, "\\ud800")]
SAVED_AS = {
    "as it is": lambda data: data,
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "utf-16": lambda data: data.decode().encode("utf-16"),
}


class Edit(NamedTuple):
    place: tuple  # The file's name, then keys and indices.
    action: str
    odd: str
    number: int


class Scratch(NamedTuple):
    file: str
    at: int
    cut: int
    added: bytes


def changed(tree, place, value):
    """A copy, with the value at that place."""
    if not place:
        return value
    copy, (key, *rest) = dict(tree) if isinstance(tree, dict) else list(tree), place
    if value is GONE and not rest:
        del copy[key]
    else:
        copy[key] = changed(tree[key], rest, value) if rest else value
    return copy


def _at(tree, place):
    return _at(tree[place[0]], place[1:]) if place else tree


def _places(tree, place=()):
    """The first items of a list stand for the rest."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree[:3]) if isinstance(tree, list) else ()
    return [found for key, each in items for found in [(*place, key), *_places(each, (*place, key))]]


def _edited(files, edit, odd):
    (place, action, _, number), value, old = edit, odd[edit.odd], _at(files, edit.place)
    if action == "nudge":
        kinds = [(torch.Tensor, _NEAR_TENSOR), (int | float, _NEAR_NUMBER), (str, _NEAR_TEXT), (list, _NEAR_LIST)]
        ways = next((ways for kind, ways in kinds if isinstance(old, kind)), [lambda x: dict(reversed(x.items()))])
        return changed(files, place, ways[number % len(ways)](old))
    if action == "borrow":
        others = _places(files[place[0]], place[:1])
        return changed(files, place, _at(files, others[number % len(others)]))
    if action in ("rename", "repeat") and len(place) > 1:
        key = value if number % 2 else _NEAR_TEXT[number % len(_NEAR_TEXT)](place[-1])
        return changed(changed(files, place, GONE) if action == "rename" else files, (*place[:-1], key), old)
    return changed(files, place, GONE if action == "drop" else value)


def _unquoted(text):
    return re.sub(r"""["']?RAW([0-9a-f]*)RAW["']?""", lambda found: bytes.fromhex(found[1]).decode(), text).encode()


def torch_saved(held, **options):
    torch.save(held, file := io.BytesIO(), **options)
    return file.getvalue()


def _safetensors(held):
    if any(each.numel() > 2**20 or each.is_meta for each in held.values()):
        raise ValueError("this format has no such tensor")
    return save({name: each.detach().contiguous().clone() for name, each in held.items()})


WRITERS = {
    ".json": lambda held: _unquoted(json.dumps(held, indent=1)),
    ".yaml": lambda held: _unquoted(yaml.safe_dump(held, sort_keys=False)),
    ".pkl": pickle.dumps,
    ".pt": torch_saved,
    ".bin": lambda held: torch_saved(held, _use_new_zipfile_serialization=False),
    ".safetensors": _safetensors,
}


def _encoded(files, writers, saved_as="as it is"):
    def one(suffix, held):
        if isinstance(held, bytes):
            return held
        return SAVED_AS[saved_as if suffix in (".json", ".yaml") else "as it is"](writers[suffix](held))

    return {name: one(Path(name).suffix, held) for name, held in files.items()}


class Capped:
    """Calls `work` in a child, which serves until it dies. Any end but an answer fails the test.

    The child is forked, so it has the imports and fixtures already. It has no threads, so `work` must not run a build.
    """

    def __init__(self, work, seconds=MOST_SECONDS):
        if not Path("/proc/self/statm").exists():
            pytest.skip("the cap on memory needs Linux")
        self._work, self._seconds, self._pid = work, seconds, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._end()

    def __call__(self, *arguments):
        if not self._pid:
            self._start()
        self._pipe.send(arguments)
        if not self._pipe.poll(10 * self._seconds):  # One that waits takes no processor time.
            self._end()
            raise AssertionError("over the cap on time")
        try:
            fault, answer = self._pipe.recv()
        except EOFError:
            status = self._end()
            fault = "over the cap on time" if status == -signal.SIGPROF else f"crashed with status {status}"
        if fault:
            self._end()
            raise AssertionError(fault)
        return answer

    def _end(self):
        if pid := self._pid:
            self._pid = None
            os.kill(pid, signal.SIGKILL)
            self._pipe.close()
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _start(self):
        self._pipe, far_end = Pipe()
        with warnings.catch_warnings(action="ignore"):  # Of the other threads, whose locks the child never takes.
            self._pid = os.fork()
        if self._pid:
            far_end.close()
            return
        try:
            self._pipe.close()
            self._serve(far_end)
        finally:
            os._exit(1)

    def _serve(self, pipe):
        """The kernel keeps both caps, so they hold in native code. A reader may catch a failed allocation, so the
        peak is checked too."""
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2 * MOST_MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # It has read the environment already.
        warnings.simplefilter("ignore")
        most = _peak() + MOST_MEMORY
        while True:
            arguments = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, self._seconds)
            try:
                answer = self._work(*arguments)
                pipe.send(("over the cap on memory" if _peak() > most else None, answer))
            except BaseException:  # A panic in Rust is no Exception.
                pipe.send(("\n".join(line[:300] for line in traceback.format_exc(-12).splitlines()[-60:]), None))


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Reader:
    """`read` takes a folder, and refuses it or gives a result. `check` takes both, and asserts that it is right."""

    def __init__(self, read, check, *valid, odd=None, writers=None):
        self.read, self.check, self.valid = read, check, valid
        self.odd, self.writers = ODD | (odd or {}), WRITERS | (writers or {})

    def fuzz(self, examples):
        counts = Counter()
        with tempfile.TemporaryDirectory() as scratch, Capped(self._damaged) as run:
            for number in range(len(self.valid)):
                saved_as = list(SAVED_AS)[number % len(SAVED_AS) :: len(self.valid)]
                assert {run(scratch, number, [], [], each) for each in saved_as} == {"read"}

            @settings(max_examples=LONG_RUN or examples, derandomize=not LONG_RUN, suppress_health_check=HealthCheck)
            @given(st.one_of([self._damages(number) for number in range(len(self.valid))]))
            def attempt(damage):
                counts[run(scratch, *damage).partition(":")[0]] += 1

            attempt()
        print(dict(counts))
        assert min(counts["read"], counts["refused"]) >= counts.total() / 20, "the examples do not get far enough"

    def outcome(self, place, value, number=0):
        """For a valid example with one change: `read`, or the refusal's message."""
        with tempfile.TemporaryDirectory() as scratch:
            data = _encoded(changed(self.valid[number], place, value), self.writers)
            with Capped(lambda: self._outcome(scratch, data)) as run:
                return run()

    def _damages(self, number):
        files, actions = self.valid[number], ["nudge"] * 4 + ["replace"] * 3 + ["borrow", "drop", "rename", "repeat"]
        choices = (_places(files), actions, list(self.odd), range(420))
        edits = st.builds(Edit, *map(st.sampled_from, choices))
        at = st.sampled_from(range(2048)) | st.integers(-(2**16), 2**16)  # Most formats start with their structure.
        added = st.sampled_from(_WORDS) | st.binary(max_size=4)
        scratches = st.builds(
            Scratch, st.sampled_from(list(files)), at, st.sampled_from([-1, -1, -1, 0, 1, 2**30]), added
        )
        edited, scratched = st.lists(edits, min_size=1, max_size=1), st.lists(scratches, min_size=1, max_size=2)
        one, none, saved_as = st.just(number), st.just([]), st.sampled_from(list(SAVED_AS))
        return st.one_of(
            st.tuples(one, edited, none, saved_as),
            st.tuples(one, st.lists(edits, min_size=1, max_size=3), none, saved_as),
            st.tuples(one, none, scratched, st.just("as it is")),
        )

    def _damaged(self, scratch, number, edits, scratches, saved_as):
        files = self.valid[number]
        try:
            for each in edits:
                files = _edited(files, each, self.odd)
            data = _encoded(files, self.writers, saved_as)
        except Exception:  # The edit does not apply there, or the format cannot hold its result.
            return "unwritable"
        for name, at, cut, added in scratches:  # A cut of -1 writes over, which moves nothing.
            at %= len(data[name]) + 1
            data[name] = data[name][:at] + added + data[name][at + (len(added) if cut < 0 else cut) :]
        return self._outcome(scratch, data)

    def _outcome(self, scratch, data):
        tempfile.tempdir = scratch  # The child leaves without clearing up.
        shutil.rmtree(scratch)
        (folder := Path(scratch, "files")).mkdir(parents=True)
        for name, each in data.items():
            (folder / name).write_bytes(each)
        try:
            result = self.read(folder)
        except IngotError as error:
            message = str(error).replace(scratch, "")
            assert len(os.fsdecode(os.fsencode(message))) <= LONGEST_REFUSAL, message[:100] + " ... " + message[-100:]
            return f"refused: {message}"
        self.check(folder, result)
        return "read"


def loaded(path):
    """A JSON file, without our reader."""
    return json.loads(path.read_bytes())
