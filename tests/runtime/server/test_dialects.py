"""The boundary between the dialects and the rest of the server. No test here needs a model."""

import pickle

from runtime.cluster.replica import portable
from runtime.scheduler.logprobs import Logprob, LogprobList
from runtime.server.protocol import Logprobs, TextDelta
from tests.test_layout import imports

DIALECTS = "runtime.server.dialects"


def test_only_the_app_imports_a_dialect():
    importers = {module for module, name in imports() if name.startswith(DIALECTS) and not module.startswith(DIALECTS)}
    assert importers == {"runtime.server.app"}


def test_a_dialect_knows_neither_the_engine_nor_the_cluster():
    hidden = ("runtime.engine", "runtime.cluster", "runtime.server.local", "runtime.server.pool")
    assert [
        (module, name) for module, name in imports() if module.startswith(DIALECTS) and name.startswith(hidden)
    ] == []


def test_an_event_leaves_a_replica_with_only_its_own_tokens_bytes():
    scores = LogprobList()
    scores.append(Logprob(7, -0.5, [(9, -0.25), (7, -0.5)]))
    event, _ = portable(TextDelta(0, "7", False, Logprobs(scores, lambda token: b"%d" % token)))
    received = pickle.loads(pickle.dumps(event))  # A lambda, like a vocabulary, could not be pickled.
    assert list(received.logprobs.scores) == list(scores)
    assert [received.logprobs.bytes_of(token) for token in (7, 9)] == [b"7", b"9"]
