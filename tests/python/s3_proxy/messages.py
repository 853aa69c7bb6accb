"""Requests and answers, and their version 4 signatures in Amazon's and Google's forms."""

import hashlib
import hmac
import re
import time
from dataclasses import dataclass, field
from urllib.parse import quote


@dataclass
class Request:
    method: str
    path: str  # decoded
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)  # names are in lower case
    body: bytes = b""
    bucket: str = ""
    key: str = ""

    @property
    def operation(self) -> str:
        if "session" in self.query:
            return "CreateSession"
        if "uploads" in self.query:
            return "CreateMultipartUpload" if self.key else "ListMultipartUploads"
        if "uploadId" in self.query:
            return {
                "PUT": "UploadPart",
                "POST": "CompleteMultipartUpload",
                "DELETE": "AbortMultipartUpload",
            }.get(self.method, "ListParts")
        if self.method == "GET" and not self.key:
            return "ListObjects"
        return self.method.title() + ("Object" if self.key else "Bucket")

    @property
    def encoded_query(self) -> str:
        return "&".join(f"{name}={quote(self.query[name], safe='')}" for name in sorted(self.query))


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def error(status: int, code: str, message: str) -> Answer:
    text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Answer(status, text.encode(), {"content-type": "application/xml"})


def precondition_failed() -> Answer:
    return error(412, "PreconditionFailed", "At least one of the preconditions did not hold.")


def _signature(request: Request, secret: str, form: str, scope: str, names: str) -> str:
    prefix = {"AWS4": "x-amz", "GOOG4": "x-goog"}[form]
    headers = "".join(f"{name}:{request.headers.get(name, '')}\n" for name in names.split(";"))
    payload = request.headers.get(f"{prefix}-content-sha256", "")
    lines = [request.method, quote(request.path), request.encoded_query, headers, names, payload]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    text = f"{form}-HMAC-SHA256\n{request.headers.get(f'{prefix}-date')}\n{scope}\n{digest}"
    key = (form + secret).encode()
    for step in [*scope.split("/"), text]:
        key = hmac.digest(key, step.encode(), "sha256")
    return key.hex()


def signed_region(request: Request, secret: str) -> str | None:
    """The region that the request is signed for, or None if the signature is wrong."""
    match = re.fullmatch(
        r"(AWS4|GOOG4)-HMAC-SHA256 Credential=[^/]+/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)",
        request.headers.get("authorization", ""),
    )
    if not match or match[4] != _signature(request, secret, match[1], match[2], match[3]):
        return None
    return match[2].split("/")[1]


def sign(request: Request, key_id: str, secret: str) -> None:
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    request.headers |= {"x-amz-date": now, "x-amz-content-sha256": "UNSIGNED-PAYLOAD"}
    scope = f"{now[:8]}/us-east-1/s3/aws4_request"
    names = ";".join(sorted(n for n in request.headers if n == "host" or n.startswith("x-amz-")))
    request.headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={names}, "
        f"Signature={_signature(request, secret, 'AWS4', scope, names)}"
    )
