"""Runs moto on a loopback port, behind those of S3's rules that moto does not enforce.

    strict_moto.py PORT

`PUT /_rules` with a JSON object changes the rules from DEFAULT_RULES.
"""

import base64
import hashlib
import io
import json
import sys

from moto.moto_server.werkzeug_app import (
    DomainDispatcherApplication,
    create_backend_app,
)
from werkzeug.serving import run_simple
from werkzeug.wrappers import Request, Response

DEFAULT_RULES = {
    # "required" as under Object Lock, "optional", or "unsupported" as on some S3-compatible servers.
    "checksums": "required",
    # The headers that the bucket's policy demands of each request that creates an object.
    "encryption": {},
    # The IAM actions that are denied.
    "denied": [],
    # The only access key that is accepted, if any is given.
    "access_key": None,
    # The bucket's region, if requests must be signed for it.
    "region": None,
}
CHECKSUM = "x-amz-checksum-sha256"
ENCRYPTION = "x-amz-server-side-encryption"


class Refusal(Exception):
    """An error as S3 sends it."""

    def __init__(self, status, code, message):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self.response = Response(body, status, content_type="application/xml")


def operation_of(request):
    """The name of the call in S3's API."""
    if "/" not in request.path.strip("/"):
        return "ListObjects"
    if "uploads" in request.args:
        return "CreateMultipartUpload"
    if "uploadId" in request.args:
        names = {"PUT": "UploadPart", "POST": "CompleteMultipartUpload", "DELETE": "AbortMultipartUpload"}
        return names[request.method]
    if "x-amz-copy-source" in request.headers:
        return "CopyObject"
    return {"PUT": "PutObject", "DELETE": "DeleteObject"}.get(request.method, "GetObject")


def actions_of(operation, uses_kms):
    """The IAM actions that the call needs."""
    generate, decrypt = (["kms:GenerateDataKey"], ["kms:Decrypt"]) if uses_kms else ([], [])
    return {
        "ListObjects": ["s3:ListBucket"],
        "PutObject": ["s3:PutObject", *generate],
        "CreateMultipartUpload": ["s3:PutObject", *generate],
        "UploadPart": ["s3:PutObject", *decrypt],
        "CompleteMultipartUpload": ["s3:PutObject"],
        "CopyObject": ["s3:GetObject", "s3:PutObject", *generate, *decrypt],
    }.get(operation, [f"s3:{operation}"])


class StrictMoto:
    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.rules = DEFAULT_RULES

    def __call__(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        if request.path == "/_rules":
            self.rules = DEFAULT_RULES | json.loads(body)
            return Response()(environ, start_response)
        authorization = request.headers.get("authorization", "")
        if (action := request.headers.get("x-amz-target", "").replace(".", ":")) in self.rules["denied"]:
            error = {"__type": "AccessDeniedException", "Message": f"Not authorized to perform: {action}"}
            return Response(json.dumps(error), 400)(environ, start_response)
        # The tests' own calls have the signature 0, and are free of the rules.
        if "/s3/aws4_request" not in authorization or authorization.endswith("Signature=0"):
            return self.moto(environ, start_response)

        operation = operation_of(request)
        try:
            self.check_caller(authorization, operation)
            self.check_encryption(request, operation)
            self.check_checksum(request, operation, body)
        except Refusal as refusal:
            return refusal.response(environ, start_response)
        response = Response.from_app(self.moto, environ)
        if operation == "UploadPart" and CHECKSUM in request.headers:
            response.headers[CHECKSUM] = request.headers[CHECKSUM]
        return response(environ, start_response)

    def check_caller(self, authorization, operation):
        key, _, region = authorization.split("Credential=")[1].split("/")[:3]
        if self.rules["access_key"] not in (None, key):
            raise Refusal(403, "InvalidAccessKeyId", "The access key is unknown.")
        if self.rules["region"] not in (None, region):
            raise Refusal(301, "PermanentRedirect", "The bucket has another endpoint.")
        uses_kms = self.rules["encryption"].get(ENCRYPTION, "").startswith("aws:kms")
        for action in actions_of(operation, uses_kms):
            if action in self.rules["denied"]:
                # S3 names a KMS action. It does not always name its own.
                message = f"Not authorized to perform: {action}" if action.startswith("kms:") else "Access Denied"
                raise Refusal(403, "AccessDenied", message)

    def check_encryption(self, request, operation):
        if operation in ("PutObject", "CopyObject", "CreateMultipartUpload"):
            if any(request.headers.get(name) != value for name, value in self.rules["encryption"].items()):
                raise Refusal(403, "AccessDenied", "Access Denied")
        elif ENCRYPTION in request.headers:
            raise Refusal(400, "InvalidArgument", f"{ENCRYPTION} is not supported for this operation.")

    def check_checksum(self, request, operation, body):
        if self.rules["checksums"] == "optional":
            return
        if self.rules["checksums"] == "unsupported":
            if any(name.lower().startswith("x-amz-checksum-") for name, _ in request.headers):
                raise Refusal(501, "NotImplemented", "A header is not implemented.")
        elif operation in ("PutObject", "UploadPart"):
            if CHECKSUM not in request.headers:
                raise Refusal(400, "InvalidRequest", "A checksum is required with Object Lock parameters.")
            if request.headers[CHECKSUM] != base64.b64encode(hashlib.sha256(body).digest()).decode():
                raise Refusal(400, "BadDigest", "The checksum does not match.")
        elif operation == "CompleteMultipartUpload" and body.count(b"<Part>") != body.count(b"<ChecksumSHA256>"):
            raise Refusal(400, "InvalidRequest", "Each part must be listed with its checksum.")


if __name__ == "__main__":
    run_simple("127.0.0.1", int(sys.argv[1]), StrictMoto(), threaded=True)
