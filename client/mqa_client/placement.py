"""Which pod holds a sequence, by rendezvous hashing.

Schedulers of every release and language must agree on it, so the hash can never change.
"""

from collections import Counter
from collections.abc import Iterable
from hashlib import sha256
from numbers import Integral

from mqa_client.errors import InvalidArgument


def place_sequence(sequence_id: str | bytes | int, pods: Iterable[str]) -> str:
    """The pod for a sequence. When a pod leaves `pods`, only its own sequences move."""
    return rank_pods(sequence_id, pods)[0]


def rank_pods(sequence_id: str | bytes | int, pods: Iterable[str]) -> list[str]:
    """The pods in the order that a sequence prefers them, whatever order they came in.

    That is by descending SHA-256 of the pod's name, a zero byte and the id. Text is UTF-8, and an
    integer stands for its decimal text.
    """
    suffix = b"\0" + _id_bytes(sequence_id)
    return sorted(_names(pods), key=lambda pod: sha256(pod.encode() + suffix).digest())[::-1]


def _id_bytes(sequence_id: object) -> bytes:
    if isinstance(sequence_id, bytes):
        return sequence_id
    if isinstance(sequence_id, Integral) and not isinstance(sequence_id, bool):
        return b"%d" % int(sequence_id)
    if isinstance(sequence_id, str):
        return sequence_id.encode(errors="surrogatepass")
    raise InvalidArgument(f"sequence_id is {sequence_id!r}; it must be text, bytes or an integer")


def _names(pods: Iterable[str]) -> list[str]:
    if isinstance(pods, str) or not isinstance(pods, Iterable):
        raise InvalidArgument(f"pods is {pods!r}; it must be a collection of names")
    names = list(pods)
    if not names:
        raise InvalidArgument("pods is empty; it must name at least one pod")
    for name in names:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InvalidArgument(f"pods holds {name!r}; each name must be printable text")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InvalidArgument(f"pods holds {name!r} {count} times; each name may appear once")
    return names
