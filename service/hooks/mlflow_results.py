"""The tags that tell a model version's users how its conversion went.

They are also the hook's only state. The tag `attempt` names the latest attempt, so that an earlier one's jobs can be
ignored, and the variant that ends last finds the others' statuses here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jax2tflite.schemas.job import UNFINISHED
from jax2tflite.schemas.problem import Problem
from jax2tflite.service.hooks.mlflow_client import Mlflow
from jax2tflite.service.jobs.job_store import new_id

TAG = "jax2tflite."
RESULT_TAG, RETRY_TAG = f"{TAG}result.", f"{TAG}retry"
WHOLE = ""
"""In place of a variant's name: the version itself. It is the only variant of a version without a project file."""

_ATTEMPT, _VARIANTS = f"{RESULT_TAG}attempt", f"{RESULT_TAG}variants"


def result_in(tags: Mapping[str, str], variant: str = WHOLE) -> dict[str, str]:
    """One variant's result tags, by their short names. An empty tag stands for a deleted one."""
    return {key.rpartition(".")[2]: value for key, value in tags.items() if value and _variant_of(key) == variant}


def _variant_of(key: str) -> str | None:
    return key.removeprefix(RESULT_TAG).rpartition(".")[0] if key.startswith(RESULT_TAG) else None


def _key(variant: str, name: str) -> str:
    return f"{RESULT_TAG}{variant}.{name}" if variant else RESULT_TAG + name


class Attempt:
    """One conversion of all a version's variants."""

    def __init__(self, mlflow: Mlflow, details: Mapping[str, Any]) -> None:
        """`details` are those of an outbox task. One from an earlier release has neither entry."""
        self._mlflow = mlflow
        self._id: str | None = details.get("attempt")
        self._variants: list[str] = details.get("variants", [WHOLE])

    @property
    def details(self) -> dict[str, Any]:
        return {"attempt": self._id, "variants": self._variants}

    @classmethod
    def begin(cls, mlflow: Mlflow, variants: Sequence[str] = (WHOLE,)) -> Self:
        """Supersede any earlier attempt. Its other tags stay until they are replaced."""
        # In this order, so that a client never sees the old status without the retry tag, and a search never sees
        # that tag with the new attempt.
        mlflow.set_tag(_key(WHOLE, "status"), "queued")
        if mlflow.tags().get(RETRY_TAG):
            mlflow.delete_tag(RETRY_TAG)
        mlflow.set_tag(_ATTEMPT, attempt := new_id())
        if WHOLE not in variants:
            mlflow.set_tag(_VARIANTS, ",".join(variants))
            for variant in variants:
                mlflow.set_tag(_key(variant, "status"), "queued")
        return cls(mlflow, {"attempt": attempt, "variants": list(variants)})

    def is_latest(self) -> bool:
        return result_in(self._mlflow.tags()).get("attempt") == self._id

    def end(self, variant: str, status: str, problem: Problem | None = None, **facts: str | None) -> None:
        """Replace a variant's result, and the version's too once every variant has one."""
        if not self.is_latest():
            return
        facts |= {"code": problem.code, "error": problem.detail} if problem else {}
        if variant == WHOLE:
            self._replace(WHOLE, status, facts, lambda key: key != _ATTEMPT)
            return
        self._replace(variant, status, facts, lambda key: _variant_of(key) == variant)
        # Each variant writes its status before it reads the others', so the last one to end sees them all.
        tags = self._mlflow.tags()
        results = {name: result_in(tags, name) for name in self._variants}
        if not any(result.get("status") in (None, *UNFINISHED) for result in results.values()):
            self._summarize(results)

    def _summarize(self, results: Mapping[str, Mapping[str, str]]) -> None:
        statuses = [result["status"] for result in results.values()]
        present = [status for status in ("failed", "cancelled", "succeeded") if status in statuses]
        failures = {name: result for name, result in results.items() if "code" in result}
        facts = {
            "summary": ", ".join(f"{statuses.count(status)} {status}" for status in present),
            "code": next((result["code"] for result in failures.values()), None),
            "error": "\n".join(f"{name}: {result.get('error')}" for name, result in failures.items()),
        }
        self._replace(
            WHOLE, present[0], facts, lambda x: x not in (_ATTEMPT, _VARIANTS) and _variant_of(x) not in results
        )

    def _replace(
        self, variant: str, status: str, facts: Mapping[str, str | None], is_old: Callable[[str], bool]
    ) -> None:
        """A copied version inherits result tags, so old ones are deleted. The status is last, since clients poll it."""
        tags = {_key(variant, name): value for name, value in {**facts, "status": status}.items() if value}
        for key, value in self._mlflow.tags().items():
            if value and key.startswith(RESULT_TAG) and key not in tags and is_old(key):
                self._mlflow.delete_tag(key)
        for key, value in tags.items():
            self._mlflow.set_tag(key, value)
