"""Watching the instance's metadata for the two minutes' notice of a spot reclaim."""

import http.client
import os
import urllib.request


def metadata_url() -> str | None:
    """Return the address of the instance metadata service, or None if the environment disables it."""
    if url := os.environ.get("SPOTSWEEP_METADATA_URL"):
        return url
    is_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return None if is_disabled else "http://169.254.169.254"


class Notice:
    """Asks the metadata service whether EC2 has given notice. A request that fails counts as no notice."""

    def __init__(self, url: str | None) -> None:
        self._url = url
        self._token = ""
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_given(self) -> bool:
        if not self._url:
            return False
        try:
            if not self._token:
                self._token = self._ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"})
            self._ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": self._token})
        except (OSError, http.client.HTTPException) as error:  # 404 until there is a notice.
            if getattr(error, "code", None) == 401:  # The token has expired.
                self._token = ""
            return False
        return True

    def _ask(self, method: str, path: str, headers: dict[str, str]) -> str:
        request = urllib.request.Request(f"{self._url}/latest/{path}", headers=headers, method=method)
        with self._opener.open(request, timeout=2) as reply:
            return reply.read().decode()
