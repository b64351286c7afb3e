"""OpenAI's embeddings: the body, its parsing, and the rendering of the vectors."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Field

from runtime.scheduler.sampling import Floats
from runtime.server.dialects.blocks import embedded
from runtime.server.dialects.fields import Items, Positive, ScopedBody, Tokens, each_prompt
from runtime.server.protocol import MAX_INPUTS, EmbeddingRequest, Event


class EmbeddingBody(ScopedBody):
    input: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1, max_length=MAX_INPUTS)]
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] | None = None


def parse_embedding(body: EmbeddingBody, model: str) -> EmbeddingRequest:
    return EmbeddingRequest(model=model, inputs=each_prompt(body.input), dimensions=body.dimensions, **body.scope())


def render_embeddings(body: EmbeddingBody, events: list[Event]) -> dict[str, Any]:
    def written(vector: Floats) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    started, vectors = embedded(events)
    data = ({"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors))
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], started.prompt_tokens)
    return {"object": "list", "model": started.model, "data": data, "usage": usage}
