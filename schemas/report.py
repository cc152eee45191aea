"""The report that comes with every model."""

from typing import Literal

from pydantic import BaseModel


class Report(BaseModel):
    verdict: Literal["pass", "fail", "unverified", "off"]
    summary: str
    backend: Literal["tf", "direct"]
