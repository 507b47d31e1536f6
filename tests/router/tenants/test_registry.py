"""Whose each key is, and how that follows the file."""

import logging

import pytest

from router.tenants.registry import TenantRegistry
from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.errors import StartupError
from wire.settings import Settings

FIRST = "- name: a\n  keys: [hush-a]\n"
SECOND = "- name: b\n  keys: [hush-b]\n"


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text(FIRST)
    return file


def registry_of(file=None, **settings):
    return TenantRegistry(Settings("m", tenants=file and str(file), **settings))


def names(registry):
    return [tenant.name for tenant in registry.tenants]


def settle(registry):
    registry.poll()
    registry.poll()


def test_without_keys_there_is_only_the_default_tenant():
    assert registry_of().tenants == [DEFAULT_TENANT]


def test_an_api_key_has_the_same_name_beside_any_other_keys(file):
    # openssl kdf -keylen 4 -kdfopt digest:SHA256 -kdfopt pass:key-a -kdfopt iter:10000 \
    #     -kdfopt 'salt:kvrelay tenant name' PBKDF2
    own = Tenant("key-e49d14f4", 1.0)
    assert registry_of(api_key=("key-a", "key-a")).tenants == [own]
    registry = registry_of(file, api_key=("key-b", "key-a"))
    assert registry.holder_of("key-a").tenant == own
    assert len(registry.tenants) == 3


def test_keys_whose_names_would_collide_stay_apart(monkeypatch):
    monkeypatch.setattr("router.tenants.keys.NAME_DIGITS", 1)
    keys = tuple(map(str, range(17)))
    forwards, backwards = (names(registry_of(api_key=keys[::step])) for step in (1, -1))
    assert len(forwards) == 17
    assert forwards == backwards[::-1]


def test_an_api_key_that_the_file_lists_is_its_tenants_until_it_leaves(file, caplog):
    registry = registry_of(file, api_key=("hush-a",))
    assert registry.tenants == [Tenant("a")]
    for text in (SECOND, SECOND + "  weight: 2"):
        file.write_text(text)
        settle(registry)
    name = registry.holder_of("hush-a").tenant.name
    assert name.startswith("key-")
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert warning.endswith(f"tenant a is also an --api-key, so it still works, as {name}")


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        ("", {"admin_key": "hush-a"}, "line 2: a key is also the admin key"),
        ("  cache_secret: hush", {"api_key": ("hush",)}, "line 3: cache_secret is still an --api"),
        ("- {name: key-e49d14f4, keys: k}", {"api_key": ("key-a",)}, "line 3: name is that of"),
        ("- {name: hush, keys: k}", {"api_key": ("hush",)}, "line 3: name is also a key"),
        ("- {name: hush, keys: k}", {"admin_key": "hush"}, "line 3: name is also a key"),
    ],
)
def test_a_file_that_clashes_with_the_flags_is_refused(file, more, settings, cause):
    file.write_text(FIRST + more)
    with pytest.raises(StartupError, match=f"tenants.yaml, {cause}") as raised:
        registry_of(file, **settings)
    assert "hush" not in str(raised.value)


def test_a_reload_follows_a_rename_on_save(file):
    registry = registry_of(file)
    file.rename(file.with_suffix(".yaml~"))
    registry.poll()
    assert not registry.reload_failed
    file.write_text(SECOND)
    settle(registry)
    assert registry.holder_of("hush-a") is None
    assert registry.holder_of("hush-b").tenant == Tenant("b")


def test_a_reload_follows_the_symlinks_of_a_kubernetes_secret(tmp_path):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "tenants.yaml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    publish("..1", FIRST)
    (tmp_path / "tenants.yaml").symlink_to("..data/tenants.yaml")
    registry = registry_of(tmp_path / "tenants.yaml")
    publish("..2", SECOND)
    settle(registry)
    assert names(registry) == ["b"]


def test_a_file_that_is_still_being_written_is_not_taken(file):
    registry = registry_of(file)
    whole = "- name: b\n  keys: hush-b\n" + FIRST
    for length in range(len(whole) + 1):
        file.write_text(whole[:length])
        registry.poll()
        assert (names(registry), registry.reload_failed) == (["a"], False)
    registry.poll()
    assert names(registry) == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SECOND + "  weight: hush", "line 3: weight"),
        ("", "no tenants"),
        ("- name: b\n  keys: hush-admin", "line 2: a key is also the admin key"),
        (None, "No such file"),
    ],
)
def test_a_broken_reload_keeps_the_old_tenants_and_logs_once(file, caplog, text, cause):
    registry = registry_of(file, admin_key="hush-admin")
    file.unlink() if text is None else file.write_text(text)
    for _ in range(3):
        settle(registry)
    assert (names(registry), registry.reload_failed) == (["a"], True)
    (message,) = caplog.messages
    assert cause in message
    assert "hush" not in message
    file.write_text(FIRST)
    settle(registry)
    assert not registry.reload_failed


def test_reloads_outlive_an_unforeseen_error(file, caplog, monkeypatch):
    registry = registry_of(file)
    with monkeypatch.context() as patch:
        patch.setattr("router.tenants.registry.parse_tenants", lambda text, _: float(text))
        file.write_text(SECOND)
        settle(registry)
    assert registry.reload_failed
    assert "ValueError" in caplog.text
    assert "hush" not in caplog.text
    file.write_text(FIRST + SECOND)
    settle(registry)
    assert names(registry) == ["a", "b"]
