"""How `kvrelay chat` and `kvrelay status` reach a router."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from wire.errors import StartupError


@contextmanager
def router_client(url: str) -> Iterator[httpx.Client]:
    """A client whose failures come out as one line. It takes an OpenAI base URL too."""
    base_url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    # No read timeout: a long prompt on a busy cluster may take minutes. No proxy from the
    # environment: it could not reach a router on loopback.
    timeout = httpx.Timeout(10, read=None)
    try:
        with httpx.Client(base_url=base_url, timeout=timeout, trust_env=False) as client:
            yield client
    except httpx.HTTPStatusError as error:
        raise StartupError(f"{error.request.url} answered {error.response.status_code}") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(f"no router answers at {url} ({error}); check --url") from None
