"""Google Cloud Storage's XML API, where it differs from S3 for our requests."""

import itertools
import threading
from collections.abc import Callable

from .messages import Answer, Request, error, precondition_failed

GENERATION_MATCH = "x-goog-if-generation-match"


class Google:
    def __init__(self, forward: Callable[[Request], Answer]) -> None:
        self._forward = forward
        self._locks = [threading.Lock() for _ in range(64)]
        self._numbers = itertools.count(1_700_000_000_000_001)
        self._generations: dict[str, int] = {}

    def answer(self, request: Request) -> Answer:
        headers = request.headers
        if all(any(name.startswith(kind) for name in headers) for kind in ("x-amz-", "x-goog-")):
            message = "Requests cannot specify both x-amz and x-goog headers."
            return error(400, "ExcessHeaderValues", message)
        if any("-checksum-" in name for name in headers) or b"<Checksum" in request.body[:1000]:
            return error(400, "InvalidArgument", "Amazon's checksums are not known here.")
        conditions = {"if-match", "if-none-match", GENERATION_MATCH} & headers.keys()
        if conditions and request.query.keys() & {"uploads", "uploadId"}:
            return error(400, "NotImplemented", "Multipart uploads take no preconditions.")
        if checksum := headers.get("x-goog-hash"):
            headers["x-amz-checksum-crc32c"] = checksum.removeprefix("crc32c=")
        if not request.key or request.operation == "UploadPart":
            return self._forward(request)
        with self._locks[hash(request.key) % len(self._locks)]:
            return self._answer_about_object(request)

    def _answer_about_object(self, request: Request) -> Answer:
        key, operation = request.key, request.operation
        if operation == "PutObject":
            request.headers.pop("if-match", None)
            request.headers.pop("if-none-match", None)
            wanted = request.headers.get(GENERATION_MATCH)
            if wanted == "0":
                request.headers["if-none-match"] = "*"
            elif wanted and int(wanted) != self._generations.get(key):
                return precondition_failed()
        if operation == "DeleteObject":
            if self._forward(Request("HEAD", "", bucket=request.bucket, key=key)).status == 404:
                return error(404, "NoSuchKey", "The specified key does not exist.")
            self._generations.pop(key, None)
        answer = self._forward(request)
        if answer.status < 300 and operation in ("PutObject", "CompleteMultipartUpload"):
            self._generations[key] = next(self._numbers)
        if answer.status < 300 and operation in ("HeadObject", "GetObject"):
            generation = self._generations.setdefault(key, next(self._numbers))
            answer.headers["x-goog-generation"] = str(generation)
        return answer
