"""Signatures as Standard Webhooks defines them. MLflow's are the same, except for the key's encoding."""

import base64
import hmac


def sign(key: bytes, message_id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"
