"""An engine's tenants by name. They can be added, replaced and removed while it generates."""

import hashlib
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

from runtime.engine.prompts import Prompts
from runtime.engine.tenant_tokenizer import load_tenant_tokenizer
from runtime.executor.delta_buffers import BASE
from runtime.executor.delta_packing import records
from runtime.format.delta import Delta
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import DeltaSource, locate
from runtime.format.manifest import Manifest
from runtime.scheduler.limits import Limits
from runtime.scheduler.scheduler import Scheduler
from runtime.system import advice
from runtime.system.errors import IngotError

if TYPE_CHECKING:
    from runtime.engine.grammars import Grammars

MAX_NAME = 256  # Characters.


@dataclass(frozen=True, eq=False)
class Tenant:
    """A fine-tune, or the base itself."""

    name: str
    key: int  # Identifies its weights, and so its cached prefixes. A replacement gets another.
    prompts: Prompts
    checksum: str
    stops: tuple[str, ...] = ()
    holders: list[None] = field(default_factory=list)  # A reference count that needs no lock.

    @cached_property
    def grammars(self) -> "Grammars":
        from runtime.engine.grammars import Grammars  # Few replies need llguidance.

        return Grammars(self.prompts, self.name)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep its weights loaded, even if it is removed, for replies that the scheduler does not have yet."""
        self.holders.append(None)
        try:
            yield
        finally:
            self.holders.pop()


class TenantRegistry:
    def __init__(self, scheduler: Scheduler, prompts: Prompts, limits: Limits) -> None:
        self._scheduler, self._limits = scheduler, limits
        self._manifest = scheduler.model.manifest
        self.base = Tenant(self._manifest.model, BASE, prompts, self._manifest.checksum)
        self.named: Mapping[str, Tenant] = {}  # Replaced as a whole, so that it can be read without the lock.
        self.leaving: list[Tenant] = []  # Those that were removed or replaced, and whose last replies have not ended.
        self._keys = count(BASE + 1)
        self._lock = threading.Lock()

    def find(self, name: str | None) -> Tenant:
        if name is None or name == self.base.name:
            return self.base
        if tenant := self.named.get(name):
            return tenant
        adding = "--delta NAME=PATH" if advice.in_command else "add_tenant"
        known = f"The tenants are {', '.join(self.named)}." if self.named else f"Add one with {adding}."
        raise IngotError(f"There is no tenant {name!r:.300}. {known}")

    def add(self, sources: Mapping[str, DeltaSource]) -> None:
        """Load all of these deltas, or none. One that has a tenant's name replaces it."""
        with self._lock, ExitStack() as stack:
            check_sources(sources, self.named, self._manifest)
            base = self._manifest.base
            assert base
            added, arrays = {}, {}
            for name, source in sources.items():
                delta = stack.enter_context(source.opened(self._scheduler.model.folder, self._manifest))
                added[name] = tenant = self._new_tenant(name, delta, check_fit(delta, base))
                arrays[tenant.key] = tenant.prompts.vocab_size, records(delta, base, self._manifest.table_format)
            self._scheduler.model.delta_buffers.update(arrays)
            self._publish({**self.named, **added})

    def remove(self, name: str) -> None:
        with self._lock:
            tenant = self.find(name)
            check_removal(tenant.name, self._manifest)
            self._publish({name: each for name, each in self.named.items() if each is not tenant})

    def sweep(self) -> None:
        """Free the memory of the leaving tenants whose replies have ended."""
        with self._lock:
            self._publish(self.named)

    def _publish(self, named: Mapping[str, Tenant]) -> None:
        leaving = self.leaving + [each for name, each in self.named.items() if named.get(name) is not each]
        self.named = named
        self.leaving = [each for each in leaving if each.holders or not self._scheduler.drop_tenant(each.key)]
        if len(self.leaving) < len(leaving):
            self._scheduler.model.delta_buffers.update({})

    def _new_tenant(self, name: str, delta: Delta, vocab_size: int) -> Tenant:
        tokenizer, text, stops = load_tenant_tokenizer(name, delta, vocab_size, self.base.prompts)
        checksum = hashlib.sha256(repr((self.base.checksum, delta.description, delta.files)).encode()).hexdigest()
        return Tenant(name, next(self._keys), Prompts(tokenizer, text, vocab_size, self._limits), checksum, stops)


def check_sources(sources: Mapping[str, DeltaSource], present: Collection[str], manifest: Manifest) -> None:
    """Check new tenants' names, paths and number, without reading any file."""
    for name, source in sources.items():
        is_printable = isinstance(name, str) and name.isprintable() and name == name.strip()
        if not (is_printable and 0 < len(name) <= MAX_NAME):
            raise IngotError(f"A tenant cannot be named {name!r:.300}. Use 1 to {MAX_NAME} printable characters.")
        if name == manifest.model:
            raise IngotError(f"{name} is the base's name. Give the tenant another.")
        locate(source.path)
    total = len({*present, *sources})
    if total > manifest.tenants:
        room = "1 tenant" if manifest.tenants == 1 else f"{manifest.tenants or 'no'} tenants"
        way_out = f"Export it with --tenants {total}{', or remove one' if present else ''}."
        raise IngotError(f"This build has room for {room}. {way_out}")


def check_removal(name: str, manifest: Manifest) -> None:
    if name == manifest.model:
        raise IngotError(f"{name} is the base, and cannot be removed. Name a tenant.")
