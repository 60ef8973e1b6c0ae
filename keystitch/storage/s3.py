"""s3fs, made to outlast a restart of the store. By itself it gives up within about 15 seconds."""

import asyncio
import logging
import time
from http import HTTPStatus
from typing import Any

from botocore import exceptions
from s3fs import S3FileSystem

from keystitch.errors import KeystitchError, first_line

PATIENCE_SECONDS = 180.0
_PAUSE_SECONDS = 1.0
_PASSING = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
}
_NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError, TimeoutError)


class Unavailable(KeystitchError):
    """Not an `OSError`, which fsspec's `glob` takes for an empty folder, and a file's reader for damage."""


def is_busy(error: BaseException) -> bool:
    """Whether the store has answered, with an error that passes."""
    cause = error.__cause__
    return (
        isinstance(cause, exceptions.ClientError) and cause.response["ResponseMetadata"]["HTTPStatusCode"] in _PASSING
    )


class PatientFileSystem(S3FileSystem):
    #: Shared by all calls, so that those which clean up after a failure do not each wait again.
    _down_since: float | None = None

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Every request of s3fs goes through here."""
        since = self._down_since or time.monotonic()
        while True:
            try:
                answer = await super()._call_s3(method, *arguments, **options)
            except Exception as error:
                if not is_busy(error) and not isinstance(error, _NO_ANSWER):
                    self._down_since = None
                    raise
                self._down_since = self._down_since or since
                path = f"s3://{options.get('Bucket', '')}/{options.get('Key') or options.get('Prefix', '')}"
                if time.monotonic() - since >= PATIENCE_SECONDS:
                    raise Unavailable(
                        f"{path}: the store has failed for {PATIENCE_SECONDS:g} seconds ({first_line(error)}). "
                        "The same command resumes."
                    ) from error
                logging.getLogger(__name__).warning("%s: trying again after: %s", path, first_line(error))
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                self._down_since = None
                return answer
