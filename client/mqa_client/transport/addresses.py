"""What a gRPC target says about where the server is."""

import ipaddress
import re


def host_of(address: str) -> str | None:
    """None for a Unix socket. Of a list of addresses, the first."""
    if address.startswith(("unix:", "unix-abstract:")):
        return None
    target = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?", "", address.lower()).split(",")[0]
    return re.sub(r"^\[(.*)\](:\w+)?$|^([^:]*):\w+$", r"\1\3", target)


def is_local(address: str) -> bool:
    """Whether a gRPC target is on this machine, where a proxy could not reach it."""
    if (host := host_of(address)) is None:
        return True
    try:
        ip = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return f".{host}".rstrip(".").endswith(".localhost")
    return ip.is_loopback or ip.is_unspecified
