"""Keeps a Hugging Face model's cache on the server: `with attach(model, client): ...`."""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("transformers")):
    raise ModuleNotFoundError(
        "mqa_client.transformers needs torch and transformers; "
        "install mqa-client with its `transformers` extra"
    )

from mqa_client.transformers.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
