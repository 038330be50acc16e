"""The rules and the dashboard, against a real Prometheus that scrapes a real daemon."""

import json
import math
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from support.daemon import ROOT, eventually, free_port
from support.faults import FAULTY

DEPLOY, GRAFANA = ROOT / "deploy", ROOT / "grafana"
DASHBOARD_TEXT = (GRAFANA / "dashboards" / "spectune.json").read_text()
DASHBOARD = json.loads(DASHBOARD_TEXT)
RULES_TEXT = (DEPLOY / "rules.yml").read_text()
RULES = [rule for group in yaml.safe_load(RULES_TEXT)["groups"] for rule in group["rules"]]
VARIABLES = {"$instance": ".*", "$__rate_interval": "5s", "$__range": "1h"}


class Prometheus:
    def __init__(self, url):
        self.http = httpx.Client(base_url=f"{url}/api/v1", timeout=60, trust_env=False)

    def is_scraping(self):
        with suppress(httpx.HTTPError):
            return self.values("spectune_requests_running")

    def get(self, route, **parameters):
        return self.http.get(route, params=parameters).raise_for_status().json()["data"]

    def values(self, query, over_time=False):
        """The numbers that Grafana would draw."""
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        if over_time:
            now = time.time()
            found = self.get("query_range", query=query, start=now - 300, end=now, step=1)
            points = [point for each in found["result"] for point in each["values"]]
        else:
            points = [each["value"] for each in self.get("query", query=query)["result"]]
        return [float(value) for _, value in points if math.isfinite(float(value))]


@contextmanager
def scraping(program, daemon, folder, rules=RULES_TEXT):
    """With the shipped configuration, at this daemon's port and a faster pace."""
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "500ms")
    config = config.replace("127.0.0.1:9931", daemon.url.removeprefix("http://"))
    (folder / "prometheus.yml").write_text(config)
    (folder / "rules.yml").write_text(rules)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    server = subprocess.Popen([program, *flags, f"--web.listen-address={address}"], cwd=folder)
    try:
        prometheus = Prometheus(f"http://{address}")
        eventually(prometheus.is_scraping)
        yield prometheus
    finally:
        server.kill()
        server.wait()


def panel_queries():
    for panel in DASHBOARD["panels"]:
        assert panel["type"] == "row" or panel["targets"]
        for target in panel.get("targets", []):
            yield f"{panel['title']}: {target['legendFormat']}", target["expr"], target["range"]


def test_under_traffic_every_panel_has_data_and_every_rule_runs(
    program, serve, tiny_model, tmp_path
):
    server, promtool = program("prometheus"), program("promtool")
    (tmp_path / "state").write_text("a file where the folder should be")
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1, "-np", 2, "--save-seconds", 1)
    empty = list(panel_queries()) + [
        (rule["record"], rule["record"], False) for rule in RULES if "record" in rule
    ]

    def ask(number):
        daemon.complete(
            "w1 w2 w3 " * number, max_tokens=60, ignore_eos=True, temperature=number % 2
        )

    with scraping(server, daemon, tmp_path) as prometheus, ThreadPoolExecutor(3) as pool:
        for _ in range(60):
            ask(2)
            daemon.http.post("/completion")
            list(pool.map(ask, [1, 2, 3]))
            time.sleep(0.5)
            if not (empty := [each for each in empty if not prometheus.values(*each[1:])]):
                break
        assert [name for name, *_ in empty] == []

        # Quiet alerts return nothing, and so would one with a misspelled name.
        for rule in RULES:
            prometheus.values(rule["expr"])
        names = re.findall(r"(?<![:\w])spectune_\w+", RULES_TEXT + DASHBOARD_TEXT)
        assert set(names) <= set(prometheus.get("label/__name__/values"))
        assert prometheus.values('up{job="spectune"}') == [1]
        loaded = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
        assert [rule["health"] for rule in loaded] == ["ok"] * len(RULES)
        firing = 'ALERTS{alertname="SpectuneStateNotSaved", alertstate="firing"}'
        assert eventually(lambda: prometheus.values(firing)) == [1]

    lines = daemon.http.get("/metrics").content.splitlines(keepends=True)
    exposed = b"".join(each for each in lines if b"llamacpp:" not in each)  # Not ours to name.
    checked = subprocess.run([promtool, "check", "metrics"], input=exposed, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def test_an_overloaded_daemon_alerts_and_the_panels_count_what_its_clients_did(
    program, serve, tiny_model, tmp_path
):
    (tmp_path / "keys").write_text("k name=batch")
    flags = ["-m", tiny_model, "-t", 1, "-np", 1, "--max-queue", 3, "--api-key-file", "keys"]
    daemon = serve(*flags, command=FAULTY)
    hurried = re.sub(r"for: \d+m", "for: 1s", RULES_TEXT).replace("[2m]", "[2s]")
    statuses = Counter()

    def ask(key="k", tokens=4000):
        body = {"prompt": "w1", "ignore_eos": True, "n_predict": tokens}
        return daemon.http.post("/completion", json=body, headers={"X-Api-Key": key}).status_code

    def firing():
        found = prometheus.get("query", query='ALERTS{alertstate="firing"}')["result"]
        return {alert["metric"]["alertname"] for alert in found}

    def counted(title):
        """What the panel's counters have gained, without the estimate that `increase` makes."""
        queries = [query for name, query, _ in panel_queries() if name.startswith(f"{title}:")]
        exact = re.sub(r"(increase|rate)\((.*?)\[\$\w+\]\)", r"\2", queries[0])
        assert prometheus.values(queries[0], over_time=True)
        return sum(prometheus.values(exact))

    with scraping(program("prometheus"), daemon, tmp_path, hurried) as prometheus:
        (tmp_path / "slow-steps").touch()
        with ThreadPoolExecutor(4) as pool:
            batch = [pool.submit(ask) for _ in range(4)]
            eventually(lambda: daemon.metric("requests_waiting") == 3)
            statuses.update(ask(key) for key in ["k"] * 13 + ["wrong"] * 20)
            eventually(lambda: firing() >= {"SpectuneQueueFull", "SpectuneRefusingRequests"})
            assert counted("The queue") == 1
            (tmp_path / "slow-steps").unlink()
        statuses.update(answer.result() for answer in batch)
        (tmp_path / "no-memory").touch()
        statuses.update(ask(tokens=1) for _ in range(5))
        eventually(lambda: "SpectuneFailingRequests" in firing())
        assert statuses == {200: 4, 429: 13, 401: 20, 500: 5}
        eventually(lambda: counted("Failed") == counted("Failures") == 5)
        assert counted("Refused") == counted("Refusals") == 33
        assert counted("Answered") == counted("Requests by key") == counted("Requests ended") == 9
        assert counted("Tokens by key") == counted("Tokens") == 4 * 4000


@pytest.mark.parametrize(
    "arguments",
    ["check config prometheus.yml", "check rules rules.yml", "test rules rules.test.yml"],
)
def test_promtool_passes(program, arguments):
    assert subprocess.run([program("promtool"), *arguments.split()], cwd=DEPLOY).returncode == 0


def test_every_rule_has_a_test_and_a_line_in_the_manual():
    names = [rule.get("alert") or rule["record"] for rule in RULES]
    for page in DEPLOY / "rules.test.yml", ROOT / "docs" / "metrics.md":
        assert [name for name in names if name not in page.read_text()] == []


def test_the_dashboard_is_what_its_script_makes():
    made = subprocess.check_output([sys.executable, ROOT / "scripts" / "make_dashboard.py"])
    assert json.loads(made) == DASHBOARD


def test_the_dashboard_can_be_provisioned():
    assert (DASHBOARD["id"], DASHBOARD["uid"], "__inputs" in DASHBOARD) == (None, "spectune", False)
    assert set(re.findall(r'"uid": "(.*)"', DASHBOARD_TEXT)) == {"spectune", "${datasource}"}
    assert DASHBOARD["templating"]["list"][0]["name"] == "datasource"
    sources = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yml").read_text())
    (job,) = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())["scrape_configs"]
    assert sources["datasources"][0]["jsonData"]["timeInterval"] == job["scrape_interval"]
