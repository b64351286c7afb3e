"""What a deployment serves, and how. It is the `args` of a Serve config, so users keep it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from runtime.scheduler.limits import Window
from runtime.scheduler.speculation.settings import Speculation
from runtime.server.service import ServiceOptions
from runtime.system.errors import IngotError
from runtime.system.hardware import DRIVERS
from runtime.text.thoughts import Thinking

FORMAT_VERSION = 1
STEP_TIMEOUT = 120  # Seconds.
_BACKEND = f"({'|'.join(DRIVERS)})"


def gpus_of(backend: str) -> list[str]:
    """Return the backend of each GPU that a replica needs."""
    return [each for each in backend.split(",") if each != "cpu"]


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StoredFolder(_Frozen):
    """A build or a delta. A URL is fetched, and a plain path is used where it lies."""

    url: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")  # Of the file that lists the others' hashes.


class StoredTenant(_Frozen):
    delta: StoredFolder
    conv_template: str | None = None
    system_prompt: str | None = None


class ClusterSettings(_Frozen):
    format_version: int = FORMAT_VERSION
    name: str  # MODEL as it was typed, to which the base model answers too.
    backend: str = Field(pattern=f"^{_BACKEND}(,{_BACKEND})*$")  # With commas, that of each range of a split model.
    builds: list[StoredFolder] = Field(min_length=1)  # Of one model, for different targets.
    tenants: dict[str, StoredTenant] = {}
    store: str | None = None  # Where the tenants that clients add are put.
    delta_dir: Path | None = None
    threads: PositiveInt
    queue: PositiveInt
    cache_slots: PositiveInt | None = None
    window: Window = None
    speculation: Speculation = Speculation()
    alias: str | None = None  # The name that the base model is listed by.
    thinking: Thinking | None = None
    step_timeout: PositiveFloat | None = None

    @property
    def hang_seconds(self) -> float:
        """A replica whose step takes longer has hung."""
        return self.step_timeout or STEP_TIMEOUT

    @property
    def service_options(self) -> ServiceOptions:
        return ServiceOptions(self.queue, self.alias, (self.name,), self.thinking or Thinking())

    @staticmethod
    def read(args: dict[str, Any]) -> "ClusterSettings":
        if (version := args.get("format_version")) != FORMAT_VERSION:
            raise IngotError(f"The config's args have format {version!r:.40}, not {FORMAT_VERSION}. Upgrade Ingot.")
        try:
            return ClusterSettings.model_validate(args)
        except ValidationError as error:
            first = error.errors()[0]
            raise IngotError(
                f"In the config, args.{'.'.join(map(str, first['loc']))}: {first['msg']}."
                " Correct it, or write it again with `ingot serve --write-config`."
            ) from None
