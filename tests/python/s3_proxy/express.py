"""A directory bucket of S3 Express, as the SDK's S3Client.h describes it."""

import re
from collections.abc import Callable
from xml.sax.saxutils import escape

from .messages import Answer, Request, error

SUFFIX = "--use1-az4--x-s3"


class Express:
    def __init__(self, forward: Callable[[Request], Answer], key_id: str, secret: str) -> None:
        self._forward = forward
        self._session = (
            f"<CreateSessionResult><Credentials><AccessKeyId>{key_id}</AccessKeyId>"
            f"<SecretAccessKey>{secret}</SecretAccessKey><SessionToken>session</SessionToken>"
            "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
        )
        self._uploads: dict[str, str] = {}  # the key of each unfinished one, by its id

    def answer(self, request: Request, page_size: int) -> Answer:
        operation, query = request.operation, request.query
        if operation == "CreateSession":
            return Answer(200, self._session.encode())
        if query.keys() & {"start-after", "upload-id-marker"}:
            return error(501, "NotImplemented", "Directory buckets do not support this parameter.")
        if query.get("prefix") and not query["prefix"].endswith("/"):
            return error(400, "InvalidRequest", "The prefix must end in a delimiter.")
        if operation == "ListMultipartUploads":
            return self._list_uploads(query, page_size)
        request.bucket = request.bucket.removesuffix(SUFFIX)
        answer = self._forward(request)
        if answer.status >= 300:
            return answer
        if operation == "CreateMultipartUpload":
            self._uploads[re.findall("<UploadId>(.*?)<", answer.body.decode())[0]] = request.key
        elif operation in ("CompleteMultipartUpload", "AbortMultipartUpload"):
            self._uploads.pop(query["uploadId"], None)
        elif operation == "ListObjects":
            answer.body = self._rewrite_listing(query, answer.body.decode()).encode()
        return answer

    def _list_uploads(self, query: dict[str, str], page_size: int) -> Answer:
        uploads = sorted(
            (upload, key)
            for upload, key in self._uploads.copy().items()
            if key.startswith(query.get("prefix", "")) and upload > query.get("key-marker", "")
        )
        text = "".join(
            f"<Upload><Key>{escape(key)}</Key><UploadId>{upload}</UploadId></Upload>"
            for upload, key in uploads[:page_size]
        )
        if len(uploads) > page_size:
            marker = uploads[page_size - 1][0]
            text += f"<IsTruncated>true</IsTruncated><NextKeyMarker>{marker}</NextKeyMarker>"
        return Answer(
            200, f"<ListMultipartUploadsResult>{text}</ListMultipartUploadsResult>".encode()
        )

    def _rewrite_listing(self, query: dict[str, str], text: str) -> str:
        """Spoils the order, and shows the folders of unfinished uploads on the first page."""
        pattern = "<Contents>.*?</Contents>|<CommonPrefixes>.*?</CommonPrefixes>"
        entries = re.findall(pattern, text)
        prefix = query.get("prefix", "")
        if query.get("delimiter"):
            keys = [key for key in self._uploads.copy().values() if key.startswith(prefix)]
            unfinished = {
                f"<CommonPrefixes><Prefix>{escape(key[: end + 1])}</Prefix></CommonPrefixes>"
                for key in keys
                if (end := key.find("/", len(prefix))) >= 0
            }
            entries = [entry for entry in entries if entry not in unfinished]
            if "continuation-token" not in query:
                entries += unfinished
        end_tag = "</ListBucketResult>"
        return re.sub(pattern, "", text).replace(end_tag, "".join(reversed(entries)) + end_tag)
