"""The tenants file, as people save it and type it."""

import json
import os
import re

import pytest

from router.tenants.file import read_tenants
from router.tenants.tenant import Tenant
from wire.errors import StartupError
from wire.parsing.yaml_text import MAX_CONFIG_BYTES

CLEAN = """\
tenants:
  - name: search
    keys: [hush-1, hush-2]
    weight: 2
    cache_secret: hush-old
    max_concurrent_requests: 8
    max_queued_requests: 4
    tokens_per_minute: 60000
  - name: batch
    keys:
      - hush-3
"""
LIMITS = {"max_concurrent_requests": 8, "max_queued_requests": 4, "tokens_per_minute": 60000}
AS_JSON = [
    {"name": "search", "keys": ["hush-1", "hush-2"], "weight": 2, "cache_secret": "hush-old"}
    | LIMITS,
    {"name": "batch", "keys": ["hush-3"], "weight": None, "tokens_per_minute": None},
]
ONE = "- name: a\n  keys: [hush-a]\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "tenants.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tenants(file)

    return read


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bare-list": CLEAN.removeprefix("tenants:\n"),
    "comments": "---\n# ours\n\n" + CLEAN.replace("\n", "  # why\n"),
    "trailing-blanks": CLEAN.replace("\n", " \t\n"),
    "tab-after-colon": CLEAN.replace(": ", ":\t"),
    "pasted-from-a-page": CLEAN.replace(" ", "\xa0").replace("hush-3", "hush-3\u200b"),
    "hyphens": CLEAN.replace("_", "-"),
    "capitals": CLEAN.replace("name", "Name").replace("tenants", "TENANTS"),
    "one-key": CLEAN.replace("keys:\n      -", "keys:"),
    "one-key-below": CLEAN.replace("- hush-3", "hush-3"),
    "block-key": CLEAN.replace("keys:\n      -", "keys: |\n     "),
    "quoted": re.sub(r": (\d+)", r': "\1"', CLEAN).replace("hush-3", "' hush-3 '"),
    "underscores": CLEAN.replace("60000", "60_000").replace(": 2", ": 2.0"),
    "exponent": CLEAN.replace("60000", "6e4").replace(": 8", ": 08"),
    "json": json.dumps({"tenants": AS_JSON}, separators=(",", ":")),
    "json-with-tabs": json.dumps(AS_JSON, indent="\t"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    entries = read(SAVED[form])
    assert [(entry.tenant, entry.keys, entry.cache_secret) for entry in entries] == [
        (Tenant("search", 2.0, **LIMITS), ("hush-1", "hush-2"), "hush-old"),
        (Tenant("batch", 1.0), ("hush-3",), None),
    ]
    assert "hush" not in repr(entries)


@pytest.mark.parametrize("text", ["0123", "no", "1e3", "1.10", "0x1F", "2024-01-02", "-a=", "1:30"])
def test_a_key_stays_the_text_that_was_typed(read, text):
    (entry,) = read(f"- name: 007\n  keys: {text}\n  cache_secret: {text}\n")
    assert (entry.tenant.name, entry.keys, entry.cache_secret) == ("007", (text,), text)


BAD_WEIGHTS = ["0", "-1", ".nan", "nan", ".inf", "inf", "true", "1,5", "1e7", "1e-9", "hush"]
BAD_LIMITS = ["0", "-1", "1.5", "8.000", "60,000", "60k", "yes", "9" * 16, "hush"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((text, "line 1: it lists no tenants") for text in ("", "# a", "[]", "{}", "tenants:")),
        ("tenants: []", "line 1: it lists no tenants"),
        ("hush", "line 1: the tenants must be a list"),
        ("tenants:\n  a:\n    keys: hush", "line 2: the tenants must be a list"),
        ("- hush", "line 1: the tenants must be a list"),
        ("name: a\nkeys: hush", "line 1: a field is outside any entry"),
        (CLEAN + "weight: 2", "line 12: a field is outside any entry"),
        (CLEAN + CLEAN, "line 12: tenants is set twice"),
        (CLEAN.replace("tenants", "tenant"), "line 1: unknown field; did you mean tenants"),
        (ONE + "  wieght: 2", "line 3: unknown field; did you mean weight"),
        (ONE + "  cacheSecret: hush", "line 3: unknown field; did you mean cache_secret"),
        (ONE + "  hush:", "line 3: unknown field; here it can be name, keys"),
        (ONE + "  [hush]: 1", "line 3: unknown field"),
        (ONE + "  limits: {tokens_per_minute: 1}", "line 3: .*in the tenant's entry itself"),
        (ONE + "  <<: {weight: 2}", "line 3: YAML's merge key"),
        (ONE + "  \u201cweight\u201d: 2", "line 3: .*curly quotes"),
        (ONE + "  name: b", "line 3: name is set twice; each tenant begins with"),
        (ONE + "  cache-secret: hush\n  cache_secret: hush", "line 4: cache_secret is set twice"),
        (ONE + "- name: b", "line 3: this tenant has no keys"),
        (ONE + "- keys: hush-b", "line 3: this tenant has no name"),
        *(
            (f"- keys: k\n  name: {name}", "line 2: name must be")
            for name in ("", "hush hush", "hushé", "_hush", '"hush\\nb"', "hush" * 17)
        ),
        (ONE + "- name: hush-a\n  keys: k", "line 3: name is also a key"),
        (ONE + "- name: a\n  keys: hush-b", "line 3: name repeats the one on line 1"),
        (ONE + "- name: b\n  keys: hush-a", "line 4: a key is also another tenant's, on line 2"),
        ("- name: a\n  keys:\n  - hush\n  - hush", "line 4: a key repeats one on line 3"),
        (CLEAN + "    cache_secret: hush-old", "line 12: .*share a cache with the one on line 5"),
        (CLEAN.replace("hush-old", "hush-3"), "line 11: .*share a cache with the one on line 5"),
        *((f"{ONE}  weight: {text}", "line 3: weight must be a number") for text in BAD_WEIGHTS),
        (ONE + "  weight: [2]", "line 3: weight takes a single value"),
        *(
            (f"{ONE}  tokens-per-minute: {text}", "line 3: tokens_per_minute must be a whole")
            for text in BAD_LIMITS
        ),
        *(
            (f"{ONE}  cache_secret: {text}", "line 3: cache_secret is empty")
            for text in ("", "null", "''", "#hush", "!hush", "&hush")
        ),
        *(
            (f"- name: a\n  keys: {text}", f"line 2: .*{cause}")
            for text, cause in [
                ("", "empty"),
                ("[]", "empty"),
                ("[hush, '']", "empty"),
                ("hush, hush2", "comma"),
                ("hush hush", "no space"),
                ("hush\n    weight 2", "no space"),
                ("hushé", "ASCII"),
                ("hush" * 257, "longer than 1024"),
                ("[\u201chush\u201d]", "curly quotes"),
                ("[[hush]]", "single value"),
                ("{hush: 1}", "single value"),
                ("${hush}", "names a variable"),
                ("$TEAM_KEY", "names a variable"),
            ]
        ),
        ("- name: a\n  keys:\n    -hush", "line 3: a list's dash needs a space"),
        *(
            (f"- name: a\n  keys: {text}", "not valid YAML.*line 2")
            for text in ("*hush", '"hush', "@hush", "[hush", "!hush!a b", "hush: hush", "hush\x01")
        ),
        ('- name: a\n  keys: "hush\\Uffffffff"', "line 2 has a number that is out of range"),
        ("- name: a\n\tkeys: hush", "line 2 is indented with a tab"),
        ("- name:a\n  keys: hush", "line 1 should be `key: value`"),
        (ONE + "  cache_secret = hush\n  weight: 2", "line 3 should be `key: value`"),
        ("- {name: a, keys:hush}", "line 1: a field needs a space after its colon"),
        (f"// ours\n{json.dumps(AS_JSON)}", "line 1 is not a YAML comment"),
        (ONE + "---\n" + ONE, "single document.*line 3"),
        ((ONE + "# é").encode("latin-1"), "line 3: not UTF-8"),
        ("&a [*a]", "line 1: the tenants must be a list"),
        ("- " * 1000, "nested too deeply"),
        (ONE + "#" * MAX_CONFIG_BYTES, "too large"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_a_bad_file_is_refused_with_its_line_and_no_secret(read, content, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        read(content)
    _, file_name, message = str(raised.value).partition("tenants.yaml")
    assert file_name
    assert "hush" not in message


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("none", "No such file"), (".", "Is a directory"), ("pipe", "is a pipe")):
        with pytest.raises(StartupError, match=cause):
            read_tenants(tmp_path / name)
