"""An engine's tenants by name. They can be added, replaced and removed while it generates."""

import hashlib
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from runtime.engine.prompts import Prompts
from runtime.engine.tenant_tokenizer import voice
from runtime.executor.delta_buffers import BASE, Arenas
from runtime.executor.delta_packing import records
from runtime.format.delta import Delta
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import Offer, locate
from runtime.format.manifest import Manifest
from runtime.scheduler.limits import Limits
from runtime.scheduler.scheduler import Scheduler
from runtime.system.errors import IngotError

LONGEST_NAME = 256


@dataclass(frozen=True, eq=False)
class Tenant:
    """A fine-tune, or the base itself."""

    name: str
    key: int  # Of its weights, and so of what they have cached. A replacement gets another.
    prompts: Prompts
    checksum: str
    stops: tuple[str, ...] = ()
    holders: list[None] = field(default_factory=list)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps its weights, even if it loses its name, for replies that the scheduler does not have yet."""
        self.holders.append(None)
        try:
            yield
        finally:
            self.holders.pop()


class Roster:
    def __init__(
        self, build: Path, manifest: Manifest, prompts: Prompts, limits: Limits, scheduler: Scheduler, arenas: Arenas
    ) -> None:
        self.base = Tenant(manifest.model, BASE, prompts, manifest.checksum)
        self.named: Mapping[str, Tenant] = {}  # Replaced as a whole, so that it can be read without the lock.
        self.leaving: list[Tenant] = []  # Those without a name, whose last replies have not ended.
        self._manifest, self._limits, self._scheduler, self._arenas = manifest, limits, scheduler, arenas
        self._build, self._keys, self._lock = build, count(BASE + 1), threading.Lock()

    def find(self, name: str | None) -> Tenant:
        if name is None or name == self.base.name:
            return self.base
        if tenant := self.named.get(name):
            return tenant
        advice = f"The tenants are {', '.join(self.named)}." if self.named else "Add one with --delta NAME=PATH."
        raise IngotError(f"There is no tenant {name!r:.300}. {advice}")

    def add(self, offers: Mapping[str, Offer]) -> None:
        """All of them or none. One that has a tenant's name replaces it."""
        with self._lock, ExitStack() as stack:
            check_offers(offers, self.named, self._manifest)
            base, added, arrays = self._manifest.base, {}, {}
            assert base
            for name, offer in offers.items():
                delta = stack.enter_context(offer.opened(self._build, self._manifest))
                added[name] = tenant = self._tenant(name, delta, check_fit(delta, base))
                arrays[tenant.key] = tenant.prompts.vocab_size, records(delta, base, self._manifest.table_format)
            self._arenas.update(arrays)
            self._rename({**self.named, **added})

    def remove(self, name: str) -> None:
        with self._lock:
            check_removal((tenant := self.find(name)).name, self._manifest)
            self._rename({name: each for name, each in self.named.items() if each is not tenant})

    def sweep(self) -> None:
        """Frees the memory of the leaving tenants whose replies have ended."""
        with self._lock:
            self._rename(self.named)

    def _rename(self, named: Mapping[str, Tenant]) -> None:
        leaving = self.leaving + [each for name, each in self.named.items() if named.get(name) is not each]
        self.named = named
        self.leaving = [each for each in leaving if each.holders or not self._scheduler.forget(each.key)]
        if len(self.leaving) < len(leaving):
            self._arenas.update({})

    def _tenant(self, name: str, delta: Delta, vocab_size: int) -> Tenant:
        tokenizer, text, stops = voice(name, delta, vocab_size, self.base.prompts)
        checksum = hashlib.sha256(repr((self.base.checksum, delta.description, delta.files)).encode()).hexdigest()
        return Tenant(name, next(self._keys), Prompts(tokenizer, text, vocab_size, self._limits), checksum, stops)


def check_offers(offers: Mapping[str, Offer], present: Collection[str], manifest: Manifest) -> None:
    """What can be told before any file is read."""
    for name, offer in offers.items():
        is_printable = isinstance(name, str) and name.isprintable() and name == name.strip()
        if not (is_printable and 0 < len(name) <= LONGEST_NAME):
            raise IngotError(f"A tenant cannot be named {name!r:.300}. Use 1 to {LONGEST_NAME} printable characters.")
        if name == manifest.model:
            raise IngotError(f"{name} is the base's name. Give the tenant another.")
        locate(offer.path)
    if (wanted := len({*present, *offers})) > (room := manifest.tenants):
        advice = f"Export it with --tenants {wanted}{', or remove one' * bool(present)}."
        raise IngotError(f"This build has room for {room or 'no'} tenant{'s' * (room != 1)}. {advice}")


def check_removal(name: str, manifest: Manifest) -> None:
    if name == manifest.model:
        raise IngotError(f"{name} is the base, and cannot be removed. Name a tenant.")
