"""Puts a tenant where replicas can get it, in our own format, so that they need no torch to convert it."""

from pathlib import Path

from runtime.cluster.settings import StoredTenant
from runtime.cluster.store import publish
from runtime.format.delta import DELTA_FILE
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import Offer
from runtime.format.manifest import Manifest


def publish_tenant(offer: Offer, build: Path, store: str) -> StoredTenant:
    """Of the build, only the manifest and the tokenizer are read."""
    with offer.opened(build, manifest := Manifest.load(build)) as delta:
        assert manifest.base
        check_fit(delta, manifest.base)
        stored = publish(delta.folder, DELTA_FILE, store)
    return StoredTenant(delta=stored, conv_template=offer.conv_template, system_prompt=offer.system_prompt)
