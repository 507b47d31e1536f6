"""A real Prometheus with the shipped config and the manual's, but for targets and intervals."""

import contextlib
import re
import subprocess
import time

import httpx
import psutil
import yaml

from tests.monitoring.panels import ROOT
from tests.observing import PATIENCE_S, wait_until
from tests.tools import tool

INTERVAL_MS = 500


class Prometheus:
    def __init__(self, http, targets):
        self.http = http
        self._targets = targets

    def get(self, path, **params):
        reply = self.http.get(f"/api/v1/{path}", params=params)
        assert reply.is_success, (params, reply.text)
        return reply.json()["data"]

    def query(self, query, at=""):
        """Each series' labels and value."""
        result = self.get("query", query=query, time=at)["result"]
        return [(sample["metric"], float(sample["value"][1])) for sample in result]

    def moment(self, condition="up"):
        """A time at which `condition` holds for every target, and whose samples are all in."""
        moments = []  # each target is scraped at two paths

        def found():
            time.sleep(INTERVAL_MS / 4000)  # asking more often would only slow the scrapes
            moments[:] = [at for _, at in self.query("min(timestamp(up))")]
            query = f"count(up == 1 and on (instance) ({condition})) == {2 * len(self._targets)}"
            return moments and self.query(query, moments[0])

        wait_until(found)
        return moments[0]


@contextlib.contextmanager
def running_prometheus(folder, targets):
    config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": f"{INTERVAL_MS}ms", "evaluation_interval": "2s"}
    manual = (ROOT / "docs/monitoring.md").read_text()
    [tenants_job] = yaml.safe_load(re.search(r"```yaml\n(- job_name.*?)```", manual, re.S)[1])
    del tenants_job["authorization"]
    config["scrape_configs"].append(tenants_job)
    for job in config["scrape_configs"]:
        job["static_configs"][0]["targets"] = targets
    (folder / "helm").symlink_to(ROOT / "helm")
    (folder / "deploy").mkdir()
    (folder / "deploy/prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--config.file=deploy/prometheus.yml", "--web.listen-address=127.0.0.1:0"]
    flags += ["--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([tool("prometheus"), *flags], cwd=folder) as process:
        try:
            sockets = psutil.Process(process.pid).net_connections
            wait_until(
                lambda: process.poll() is not None or any(s.status == "LISTEN" for s in sockets())
            )
            [port] = [each.laddr.port for each in sockets() if each.status == "LISTEN"]
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as http:
                wait_until(lambda: http.get("/-/ready").is_success)
                yield Prometheus(http, targets)
        finally:
            process.kill()
