"""Keys, request ids, and what the router logs of each request."""

import json
import logging
import re

import openai
import pytest
from typer.testing import CliRunner

from deploy.cli.main import app
from router.api.usage import TokenUsage
from router.http.auth import caller_of
from router.tenants.tenant import Tenant
from router.text.tokenizer import Tokenizer
from tests.observing import wait_until
from tests.router.rig import CHAT, TEXT, body_for
from wire.logs import LogFormatter
from wire.members import ClusterMember

KEYS = {"api_key": ("key-a", "key-b"), "admin_key": "key-admin"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_each_key_opens_its_own_routes_and_no_others(make_rig):
    rig = make_rig(**KEYS)
    wrong = [{}, {"authorization": b"Bearer \xff"}, {"authorization": "Basic key-a"}]
    wrong += [{"authorization": "Bearer"}, *map(bearer, ["key-", "key-aa", "key-a,key-b", "KEY-A"])]
    for method, route, status, keys in [
        ("POST", TEXT, 200, ["key-a", "key-b"]),
        ("POST", CHAT, 200, ["key-a", "key-b"]),
        ("GET", "/v1/models", 200, ["key-a", "key-b"]),
        ("GET", "/added-later", 404, ["key-a", "key-b"]),
        ("GET", "/admin/workers", 200, ["key-admin"]),
        ("GET", "/%61dmin/workers", 200, ["key-admin"]),
        ("POST", "/admin/added-later", 404, ["key-admin"]),
    ]:
        others = [bearer(key) for key in ("key-a", "key-b", "key-admin") if key not in keys]
        for headers in wrong + others:
            reply = rig.http.request(method, route, headers=headers)
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
        for key in keys:
            headers = {"authorization": f"bearer  {key}"}
            reply = rig.http.request(method, route, headers=headers, json=body_for(route))
            assert reply.status_code == status
    for route in ("/health", "/ready", "/metrics"):
        assert rig.http.get(route).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        rig.create(TEXT)
    assert rig.open_socket(TEXT, "Content-Length: 100").recv(4096).startswith(b"HTTP/1.1 401")
    assert len(rig.decode.submits) == 4

    remote = {"x-forwarded-for": "192.0.2.1"}
    assert rig.http.get("/admin/workers", headers=remote | bearer("key-admin")).status_code == 200
    keyless = make_rig(attach=False, api_key=("key-a",))
    assert keyless.http.get("/admin/workers", headers=remote | bearer("key-a")).status_code == 403


def test_no_cache_salt_reaches_another_keys_pages(make_rig):
    def salt(rig, key, cache_salt=""):
        body = body_for(TEXT, cache_salt=cache_salt)
        rig.http.post(TEXT, json=body, headers=bearer(key)).raise_for_status()
        return rig.decode.submits[-1].cache_salt

    rig = make_rig(prefill=[], api_key=("key-b", "key-a", "key-a1"))
    own = salt(rig, "key-a")
    # Stored pages are named by it: printf '' | openssl dgst -sha256 -hmac key-a
    assert own == "bc1a22a2d4e62aad438b32b5aa504abb7c5c3379de64638821480a9756883db3"
    others = [salt(rig, "key-b", text) for text in ("", "key-a", own)]
    assert len({own, *others, salt(rig, "key-a", "1"), salt(rig, "key-a1")}) == 6
    sent = b"".join(submit.SerializeToString() for submit in rig.decode.submits)
    assert not any(key in sent for key in (b"key-a", b"key-b"))
    keyless = make_rig(prefill=[])
    assert [salt(keyless, "key-a", text) for text in ("", "mine")] == ["", "mine"]


def test_a_tenants_file_alone_requires_keys_and_is_reloaded(make_rig, tmp_path, monkeypatch):
    monkeypatch.setattr("router.tenants.registry.POLL_INTERVAL_S", 0.01)
    file = tmp_path / "tenants.yaml"
    file.write_text("- {name: a, keys: [key-a, key-b], weight: 2}")
    rig = make_rig(prefill=[], tenants=str(file))
    tenants = []

    def spy(scope):
        tenants.append(caller_of(scope).tenant)
        return caller_of(scope)

    def post(key):
        return rig.http.post(TEXT, json=body_for(TEXT), headers=bearer(key)).status_code

    def salt(key):
        assert post(key) == 200
        return rig.decode.submits[-1].cache_salt

    def save(text):
        file.with_suffix(".new").write_text(text)
        file.with_suffix(".new").rename(file)

    monkeypatch.setattr("router.http.endpoint.caller_of", spy)
    assert [rig.post(TEXT).status_code, post("key-new")] == [401, 401]
    old_salt = salt("key-a")
    assert salt("key-b") != old_salt
    assert tenants[-1] == Tenant("a", 2)

    save("- {name: a, keys: [key-b, key-new], cache_secret: key-a, max_queued_requests: 9}")
    wait_until(lambda: post("key-a") == 401)
    assert salt("key-new") == salt("key-b") == old_salt
    assert tenants[-1] == Tenant("a", max_queued_requests=9)

    save("")
    wait_until(lambda: rig.app.tenant_registry.reload_failed)
    assert [rig.post(TEXT).status_code, post("key-new")] == [401, 200]


def test_chat_and_status_send_their_keys(make_rig):
    rig = make_rig(prefill=[], **KEYS)
    members = [
        ClusterMember("decode-0", "decode", rig.decode.address),
        ClusterMember("decode-1", "decode", ""),
    ]
    rig.set_members(members)
    environ = {"KVRELAY_URL": str(rig.http.base_url)}
    keys = {"KVRELAY_API_KEY": "key-a,key-b\n", "KVRELAY_ADMIN_KEY": "key-admin"}
    for command, flag, shown in (("chat", "api", "cached"), ("status", "admin", "starting")):
        refused = CliRunner().invoke(app, [command], env=environ)
        assert f"401; check --{flag}-key" in str(refused.exception)
        assert shown in CliRunner().invoke(app, [command], "Hi\n", environ | keys).output


def test_every_reply_has_the_requests_id(rig):
    headers = {"x-request-id": "trace:1"}
    bodies = [body_for(TEXT), body_for(TEXT, stream=True), {}]
    replies = [rig.http.post(TEXT, json=body, headers=headers) for body in bodies]
    replies += [rig.http.get(route, headers=headers) for route in ("/health", "/none", TEXT)]
    replies.append(rig.http.get("/admin", headers=headers | {"x-forwarded-for": "192.0.2.1"}))
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200, 404, 405, 403]
    assert {reply.headers["x-request-id"] for reply in replies} == {"trace:1"}
    first, second = rig.decode.submits
    assert first.log_id == second.log_id == "trace:1"
    assert first.request_id != second.request_id

    for asked in (None, "", "a b", "a" * 129, b"\xc3\xa9", "a]"):
        headers = {} if asked is None else {"x-request-id": asked}
        made_up = rig.http.post(TEXT, json=body_for(TEXT), headers=headers).headers["x-request-id"]
        assert re.fullmatch("[0-9a-f]{32}", made_up)
        assert rig.decode.submits[-1].log_id == made_up


def test_a_crash_is_an_error_to_the_client_and_logs_no_text(rig, monkeypatch, caplog):
    secret = "hush".upper()

    def crash(*_):
        raise ValueError(secret) from KeyError(secret)

    caplog.set_level(logging.INFO, "router")
    monkeypatch.setattr(TokenUsage, "summary", crash)
    chunks = rig.create(TEXT, stream=True, stream_options={"include_usage": True})
    next(chunks)
    with pytest.raises(openai.APIError, match="The router failed"):
        list(chunks)
    monkeypatch.setattr(Tokenizer, "encode_text", crash)
    assert rig.post(TEXT).status_code == 500

    lines = list(map(LogFormatter("router", as_json=True).format, caplog.records))
    assert secret not in "".join(lines)
    entries = list(map(json.loads, lines))
    # The first had been counted before its last bytes failed, and is not counted again.
    messages = ["completed", "The router failed", "The router failed", "failed"]
    assert [entry["message"] for entry in entries] == messages
    assert sum(rig.series("requests_total")) == 2
    assert re.search("(?s)in crash.*ValueError, whose", entries[2]["exception"])
    caplog.clear()
