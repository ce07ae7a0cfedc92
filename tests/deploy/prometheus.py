"""A real Prometheus."""

import json
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from tests.deploy.programs import eventually, free_ports, running
from tests.service.support import page


@contextmanager
def running_prometheus(folder, scrape_config, rules):
    """Yields a function that calls its HTTP API."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": [scrape_config],
        "rule_files": ["rules.yaml"],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def ask(path, **parameters):
        status, text = page(f"http://{address}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    flags = {"config.file": "prometheus.yaml", "web.listen-address": address}
    flags["storage.tsdb.path"] = "data"  # Debian's default is in /var/lib, and outlives the test.
    with running(folder, "prometheus", flags):
        eventually(lambda: page(f"http://{address}/-/ready")[0] == 200)
        yield ask
