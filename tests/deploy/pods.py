"""Runs a pod's container as a plain process, in a kubelet's place."""

import re
from urllib.parse import urlsplit

from typer.testing import CliRunner

from benchmarks.processes import ServerProcess
from mqa_server.cli import app
from tests.service.support import page


class PodProcess(ServerProcess):
    """Has the pod's arguments, variables and volumes, with its paths moved under `root`."""

    def __init__(self, release, root):
        self.pod = release.pod()
        self.container, self._release, self._root = self.pod["spec"]["containers"][0], release, root
        command, *flags = (flag.replace("=/", f"={root}/") for flag in self.container["args"])
        assert command == "serve"
        flags = [re.sub(r"port=\d+$", "port=0", flag) for flag in flags]
        super().__init__(*flags, "--host=127.0.0.1", env=self._prepare(self.container))

    def run_scheduler(self):
        """Its output. It may see only what is mounted in its own container."""
        _, container = self.pod["spec"]["containers"]
        mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
        paths = [each["value"] for each in container["env"] if each["value"][:1] == "/"]
        paths += [x.split("=")[1] for x in self.container["args"] if x.startswith("--lane-dir")]
        assert all(path.startswith(mounts) for path in paths)

        env = self._prepare(container)
        assert f"--port={env['MQA_ADDRESS'].removeprefix('localhost:')}" in self.container["args"]
        program, *arguments = container["command"] + container["args"]
        assert program == "mqa-server"
        result = CliRunner().invoke(app, arguments, env=env | {"MQA_ADDRESS": self.address})
        assert result.exit_code == 0, result.output
        return result.stdout

    def _prepare(self, container):
        """Fills its volumes, and returns its variables."""
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            folder = self._root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in _files(self._release, volumes[mount["name"]]).items():
                if not (folder / name).exists():  # The server may be reading it.
                    (folder / name).write_bytes(content)
        env = {each["name"]: each["value"] for each in container["env"]}
        env = {name: f"{self._root}{x}" if x[:1] == "/" else x for name, x in env.items()}
        return {"MQA_LANE_DIR": "", "MQA_LANE_PORT": ""} | env

    def probe(self, name):
        """The status that the container's probe of this name gets."""
        request = self.container[name]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        assert f"--metrics-port={ports[request['port']]}" in self.container["args"]
        host = urlsplit(self.metrics_url).netloc
        status, text = page(f"{request['scheme'].lower()}://{host}{request['path']}")
        assert "# HELP" not in text  # A misspelt path gets the metrics, and always passes.
        return status


def _files(release, volume):
    if source := volume.get("configMap"):
        data = release.get(f"configmaps/{source['name']}")["data"]
        return {name: text.encode() for name, text in data.items()}
    if source := volume.get("secret"):
        data = release.secret(source["secretName"])
        return {item["path"]: data[item["key"]] for item in source["items"]}
    return {}
