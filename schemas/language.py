"""The report's section on a language model."""

from __future__ import annotations

from pydantic import BaseModel, Field


class Language(BaseModel):
    most_tokens: int = Field(description="In one conversation.")
    grows: bool = Field(description="Whether the runtime grows the cache as it is needed.")
    stop_tokens: list[int]
    backends: list[str] = Field(["cpu"], description="The back ends of LiteRT-LM that the bundle allows.")
    tokens: int = Field(0, description="How many the parity check had predicted. The figures below are over these.")
    kl: float | None = Field(None, description="The mean KL divergence from JAX, in nats.")
    top1: float | None = Field(None, description="The share of tokens at which the model's first choice is JAX's.")
    perplexity: dict[str, float] = Field({}, description="In `jax`, and in each of the report's `runtimes`.")
    question: str | None = None
    answers: dict[str, str] = Field({}, description="The start of the likeliest answer, in `jax` and in `litert_lm`.")
