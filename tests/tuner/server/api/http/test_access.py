"""Keys and web origins."""

import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from pydantic import ValidationError

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.routes import inference, monitoring
from spectune.tuner.telemetry.metrics import Metrics
from support.daemon import Daemon, spectune

KEYS = ["first-s3cret", "second-s3cret", "filed-s3cret", "credential-s3cret"]
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
REBOUND = {"Origin": "http://other.example", "Host": "other.example"}
REQUEST = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "keys").write_bytes(f"\ufeff# a comment\r\n\r\n {KEYS[2]} \r\n".encode())
    (folder / "api-key").write_text(KEYS[3])
    flags = ["--api-key", ",".join(KEYS[:2]), "--api-key-file", "keys", "--log-level", "debug"]
    flags += ["--cors-origins", f"{FRIEND}/"]
    daemon = Daemon(folder, "-m", tiny_model, *flags, env={"CREDENTIALS_DIRECTORY": folder})
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Another web server on this machine. By its two names, it is two origins."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {name: f"http://{name}:{server.server_port}" for name in ("localhost", "127.0.0.1")}
        server.shutdown()


@pytest.fixture(scope="module")
def keyless(tmp_path_factory, tiny_model, site):
    folder = tmp_path_factory.mktemp("keyless")
    daemon = Daemon(folder, "-m", tiny_model, "--cors-origins", site["localhost"])
    yield daemon
    daemon.kill()


def test_every_route_but_the_page_asks_for_a_key(locked):
    frontend = Frontend(Config(), Metrics(0.3))
    paths = {route.path for route in [*inference.routes(frontend), *monitoring.routes(frontend)]}
    closed = {path for path in paths if path != "/" and not path.startswith("/page")}
    assert {"/best", "/v1/models", "/v1/completions"} <= closed
    for path in [*closed, "/health/", "/pages", "/no-such-route"]:
        for method in "GET", "POST":
            refused = locked.http.request(method, path)
            assert (path, refused.status_code) == (path, 401)
            assert refused.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("path", ["/health", "/v1/health", "/metrics", "/", "/page/main.js"])
def test_what_is_open_is_open_for_reading_only(locked, path):
    assert (locked.http.get(path).status_code, locked.http.post(path).status_code) == (200, 401)


@pytest.mark.parametrize("key", KEYS)
def test_each_key_works_as_a_bearer_token_and_in_x_api_key(locked, key):
    beside_a_proxys = {"X-Api-Key": key, "Authorization": "Basic dXNlcg=="}
    for headers in bearer(key), {"Authorization": f"bearer {key}"}, beside_a_proxys:
        assert locked.http.post("/v1/completions", json=REQUEST, headers=headers).status_code == 200


@pytest.mark.parametrize(
    "key", [b"", b"first", b"first-s3cret2", b"FIRST-S3CRET", b"# a comment", b"caf\xe9"]
)
def test_a_wrong_key_is_refused(locked, key):
    assert locked.http.get("/v1/models", headers={"X-Api-Key": key}).status_code == 401


def test_no_key_reaches_the_log_the_metrics_or_a_refusal(locked):
    locked.http.post("/v1/completions", json=REQUEST, headers=bearer(KEYS[0]))
    refusal = locked.http.get("/best", headers=bearer("wrong-s3cret")).text
    assert "s3cret" not in locked.log + refusal + locked.http.get("/metrics").text


@given(st.text(), st.sampled_from([str, lambda key: [key], lambda key: {"key": key}]))
def test_no_key_is_shown_by_the_settings_or_their_errors(text, shape):
    try:
        config = Config(api_key=shape(f"s3cret{text}"))
        shown = repr(config) + config.model_dump_json()
    except ValidationError as error:
        shown = str(error.errors())
    assert "s3cret" not in shown


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", "s3cret-é"], "printable ASCII"),
        (["--api-key", ""], "it is empty"),
        (["--protect-metrics"], "needs a key"),
        (["--cors-origins", "example.com"], "is not an origin"),
    ],
)
def test_a_bad_access_setting_ends_the_start(tiny_model, flags, words):
    ended = spectune("serve", "-m", tiny_model, "--port", 0, *flags)
    assert (ended.returncode, words in ended.stderr, "s3cret" in ended.stderr) == (78, True, False)


@pytest.mark.parametrize(
    ("content", "words"), [(None, "No such file"), ("# none\n", "no API key"), ("a\né", "line 2")]
)
def test_a_bad_key_file_does_not_leave_the_daemon_open(tmp_path, content, words):
    if content:
        (tmp_path / "keys").write_text(content, encoding="utf-8")
    with pytest.raises(ConfigError, match=words):
        Config(api_key_file=tmp_path / "keys").api_keys()


def test_origins_are_spelled_as_browsers_spell_them():
    given = "HTTPS://A.example:443/, http://b.example:8080,localhost"
    assert Config(cors_origins=given).cors_origins == ("https://a.example", "http://b.example:8080")


def test_metrics_can_be_closed_and_every_origin_let_in(serve, tiny_model):
    flags = ["--api-key", KEYS[0], "--protect-metrics", "--cors-origins", "*", "--host", "0.0.0.0"]
    daemon = serve("-m", tiny_model, *flags)
    assert daemon.http.get("/metrics").status_code == 401
    answer = daemon.http.get("/metrics", headers=bearer(KEYS[0]) | {"Origin": STRANGER})
    assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, "*")
    assert "--api-key" not in daemon.log


def test_several_addresses_and_several_names_are_served(serve, tiny_model):
    daemon = serve("-m", tiny_model, "--host", "127.0.0.2, 127.0.0.1", "-a", "b,a", "--tags", "x")
    for url in daemon.url, daemon.url.replace("127.0.0.1", "127.0.0.2"):
        (model,) = daemon.http.get(f"{url}/v1/models").json()["data"]
        assert (model["id"], model["aliases"], model["tags"]) == ("a", ["a", "b"], ["x"])


def test_a_preflight_obeys_the_cors_flags(serve, tiny_model):
    flags = ["--cors-methods", "post", "--cors-headers", "Content-Type, X-A", "--cors-credentials"]
    http = serve("-m", tiny_model, "--cors-origins", FRIEND, *flags).http

    def preflight(method, header):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return http.options("/v1/completions", headers={"Origin": FRIEND} | asked)

    assert preflight("POST", "x-a").headers["access-control-allow-credentials"] == "true"
    assert [preflight(*each).status_code for each in [("GET", "x-a"), ("POST", "x-b")]] == [400] * 2


def test_listening_beyond_loopback_without_a_key_is_warned_of(serve, tiny_model, keyless):
    assert "set --api-key" in serve("-m", tiny_model, "--host", "0.0.0.0").log
    assert "set --api-key" not in keyless.log


def test_an_allowed_origin_can_ask_first_and_can_read_a_refusal(locked):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = locked.http.options("/v1/completions", headers=asks | {"Origin": FRIEND})
    refusal = locked.http.post("/v1/completions", headers={"Origin": FRIEND})
    for answer, status in (preflight, 200), (refusal, 401):
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (
            status,
            FRIEND,
        )
    assert locked.http.options("/best", headers=asks | {"Origin": STRANGER}).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": STRANGER}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://llm.lan:8080", "Host": "llm.lan"}, 403),
        ({"Origin": "http://llm.lan", "Host": "llm.lan", "Sec-Fetch-Site": "cross-site"}, 403),
        # The daemon's own page: directly, and behind each kind of reverse proxy.
        ({"Origin": "http://localhost:9931", "Host": "localhost:9931"}, 200),
        ({"Origin": "http://[::1]:9931", "Host": "[::1]:9931"}, 200),
        ({"Origin": "https://llm.lan", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://llm.lan", "X-Forwarded-Host": "llm.lan"}, 200),
        ({"Origin": "http://llm.lan", "X-Requested-With": "spectune"}, 200),
        # A site whose name leads to 127.0.0.1, and a program behind a proxy that passes Host on.
        (REBOUND, 403),
        (REBOUND | {"X-Requested-With": "spectune", "X-Forwarded-Host": "localhost"}, 403),
        ({"Host": "localhost.other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "other.example", "Sec-Fetch-Mode": "cors"}, 200),
    ],
)
def test_a_page_gets_in_only_from_the_address_that_it_calls(keyless, headers, status):
    assert keyless.http.post("/v1/completions", json=REQUEST, headers=headers).status_code == status


def test_another_sites_name_is_refused_on_every_address_and_for_a_plain_get(serve, tiny_model):
    """A container's daemon is reached on an address that is not loopback."""
    daemon = serve("-m", tiny_model, "--host", "0.0.0.0")
    interfaces = [each for own in psutil.net_if_addrs().values() for each in own]
    addresses = [each.address for each in interfaces if each.family == socket.AF_INET]
    browser = {"User-Agent": "Mozilla/5.0"}
    for address in addresses:
        url = daemon.http.base_url.copy_with(host=address, path="/status")
        for host, status in ("other.example", 403), ("llm.local", 200), ("spectune:9931", 200):
            headers = browser | {"Host": host}
            assert httpx.get(url, headers=headers, trust_env=False).status_code == status


def test_a_key_or_an_allowed_origin_lets_a_browser_use_another_name(locked, serve, tiny_model):
    named = serve("-m", tiny_model, "--cors-origins", REBOUND["Origin"])
    for daemon, headers in (locked, REBOUND | bearer(KEYS[0])), (named, REBOUND):
        assert daemon.http.post("/v1/completions", json=REQUEST, headers=headers).is_success


def test_the_pages_scripts_load_behind_a_proxy_that_hides_its_address(locked):
    assert locked.http.get("/page/main.js", headers={"Origin": "http://llm.lan"}).status_code == 200
    assert locked.http.get("/page/%2e%2e/best").status_code == 404


def test_in_a_browser_a_foreign_pages_simple_post_does_no_work(keyless, site, program):
    post = "([url, body, mode]) => fetch(url, {method: 'POST', body: JSON.stringify(body), mode})"
    target, tokens = f"{keyless.url}/v1/completions", {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        for name, mode in ("127.0.0.1", "no-cors"), ("localhost", "cors"):
            before = keyless.metric("generation_tokens_total")
            page.goto(site[name])
            page.evaluate(f"{post}.then(answer => answer.text())", [target, REQUEST, mode])
            tokens[name] = keyless.metric("generation_tokens_total") - before
    assert tokens == {"127.0.0.1": 0, "localhost": 2}
