"""Runs a pod's container as a plain process, in a kubelet's place."""

from urllib.parse import urlsplit

from benchmarks.processes import ServerProcess
from tests.service.support import page


class PodProcess(ServerProcess):
    """Has the pod's arguments, variables and volumes, with its paths moved under `root`."""

    def __init__(self, release, root):
        self.pod = release.pod()
        (self.container,) = self.pod["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            folder = root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            for name, content in _files(release, volumes[mount["name"]]).items():
                (folder / name).write_bytes(content)

        command, *flags = (flag.replace("=/", f"={root}/") for flag in self.container["args"])
        assert command == "serve"
        env = {each["name"]: each["value"] for each in self.container["env"]}
        env = {name: f"{root}{text}" if text[:1] == "/" else text for name, text in env.items()}
        super().__init__(*flags, "--host=127.0.0.1", "--port=0", "--metrics-port=0", env=env)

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
