"""What every request passes before any route: it gets its id, and shows its origin and key."""

import hmac
import logging
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api.errors import ApiError
from router.http.origins import (
    ANY_ORIGIN,
    host_of,
    is_address,
    is_local_user,
    is_loopback,
    origin_of,
)
from router.tenants.keys import key_digest, needs_api_key
from router.tenants.registry import TenantRegistry
from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.settings import Settings

logger = logging.getLogger(__name__)

# Every other path needs a key, so a new route is guarded without asking for it.
OPEN_PATHS = frozenset({"/health", "/ready", "/metrics", "/dashboard", "/docs", "/openapi.json"})

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:;/+=@-]{1,128}")
_ID_HEADERS = ("x-request-id", "request-id")  # as OpenAI and Anthropic name it
_CALLER = "kvrelay.caller"


@dataclass(frozen=True, slots=True)
class Caller:
    log_id: str  # the client's choice, so it may repeat
    cache_secret: str | None = field(repr=False)  # its tenant's, or else its API key
    tenant: Tenant = DEFAULT_TENANT

    def salt(self, cache_salt: str) -> str:
        """Stored pages are named by it, so it may depend on nothing else and never change."""
        if self.cache_secret is None:
            return cache_salt
        return hmac.digest(self.cache_secret.encode(), cache_salt.encode(), "sha256").hex()


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope[_CALLER]
    return caller


def is_admin(path: str) -> bool:
    return f"{path}/".startswith("/admin/")


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        tenant_registry: TenantRegistry,
        error_response: Callable[[ApiError, Scope], ASGIApp],
    ) -> None:
        self._app = app
        self._error_response = error_response
        self._tenant_registry = tenant_registry
        self._admin_digest = key_digest(settings.admin_key) if settings.admin_key else None
        self._needs_key = needs_api_key(settings)
        self._origins = frozenset(map(origin_of, settings.allowed_origins))
        self._own_host = settings.host.lower()
        self._listed_hosts = {host_of(origin.partition("//")[2]) for origin in self._origins} - {""}
        self._may_be_loopback = settings.host not in ("0.0.0.0", "::")
        self._is_own_name = lru_cache(64)(self._names_this_host)
        self._keyed: ASGIApp = self._with_key
        if self._origins:
            self._keyed = CORSMiddleware(
                self._with_key,
                allow_origins=list(self._origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=[*_ID_HEADERS, "retry-after", "x-should-retry"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # this call lasts as long as the server does
            with self._tenant_registry.reloading():
                await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        asked_id = headers.get("x-request-id", "")
        log_id = asked_id if _REQUEST_ID.fullmatch(asked_id) else uuid.uuid4().hex

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                ids = ((name.encode(), log_id.encode()) for name in _ID_HEADERS)
                message["headers"] = [*message["headers"], *ids]
            return send(message)

        scope[_CALLER] = Caller(log_id, None)
        try:
            self._check_host(scope, headers.get("host"))
            self._check_origin(headers)
        except ApiError as error:
            await self._deny(error, scope, receive, send_with_id)
        else:
            await self._keyed(scope, receive, send_with_id)

    def _check_host(self, scope: Scope, host: str | None) -> None:
        """A page whose name its owner points at 127.0.0.1 has the same origin as the server."""
        if host is None or not self._may_be_loopback or self._is_own_name(host):
            return
        if is_loopback(scope["server"][0]) and host_of(host) not in self._listed_hosts:
            raise ApiError(
                403,
                "This server listens on loopback, and the Host header names another. Behind a "
                "proxy, list its address in --allowed-origins.",
                code="host_not_allowed",
            )

    def _check_origin(self, headers: Headers) -> None:
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is None or origin in self._origins or ANY_ORIGIN in self._origins:
            return
        # Any other name may have been pointed here by the page's owner, who has no key.
        is_trusted = self._needs_key or self._is_own_name(host) or is_address(host_of(host))
        if not (is_trusted and origin.partition("//")[2] == host):
            message = "Web pages of this origin are refused, unless --allowed-origins lists it."
            raise ApiError(403, message, code="origin_not_allowed")

    def _names_this_host(self, host: str) -> bool:
        return is_loopback(name := host_of(host)) or name == self._own_host

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope[_CALLER] = self._identify(scope, Headers(scope=scope))
        except ApiError as error:
            await self._deny(error, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, scope: Scope, headers: Headers) -> Caller:
        path, anonymous = scope["path"], caller_of(scope)
        if is_admin(path):
            self._check_admin(scope, headers)
            return anonymous
        if path in OPEN_PATHS or not self._needs_key:
            return anonymous
        # Claude Code may send both, and one may be a key for another server.
        holder_of = self._tenant_registry.holder_of
        holder = holder_of(_bearer_key(headers)) or holder_of(headers.get("x-api-key", ""))
        if holder is None:
            raise _wrong_key("API key", "'Authorization: Bearer KEY' or 'x-api-key: KEY'")
        return Caller(anonymous.log_id, holder.cache_secret, holder.tenant)

    def _check_admin(self, scope: Scope, headers: Headers) -> None:
        if self._admin_digest is not None:
            if not hmac.compare_digest(key_digest(_bearer_key(headers)), self._admin_digest):
                raise _wrong_key("admin key", "'Authorization: Bearer KEY'")
        elif not self._is_local(scope, headers):
            raise ApiError(
                403, "Without --admin-key, /admin answers only clients on its host, with no proxy."
            )

    def _is_local(self, scope: Scope, headers: Headers) -> bool:
        host = headers.get("host", "localhost")
        is_own_page = headers.get("origin", f"//{host}").partition("//")[2] == host
        is_direct = is_local_user(scope.get("client"), headers.keys())
        return is_direct and is_own_page and self._is_own_name(host)

    async def _deny(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        fields = {"status": error.status, "code": error.code}
        logger.info("denied", extra={"request_id": caller_of(scope).log_id, "fields": fields})
        await self._error_response(error, scope)(scope, receive, send)


def _bearer_key(headers: Headers) -> str:
    """Empty if none was shown, which no key is."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip(" \t") if scheme.lower() == "bearer" else ""


def _wrong_key(name: str, forms: str) -> ApiError:
    message = f"The {name} is missing or wrong. Send it as {forms}."
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
