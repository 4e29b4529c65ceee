"""A checkpoint as a safetensors file: data with a format version. Reading it runs no code.

Each parameter has the tensors `values/NAME`, `first_moment/NAME`, `second_moment/NAME` and `adam_steps/NAME`. The
metadata key `hedgerow` holds JSON: `format_version`, `version`, `config`, `datasets` (with any feature schema), the
parameters' names in order, and a SHA-256 of the tensors in that order.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from hedgerow_protos.atomic_write import write_atomic
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields

FORMAT_VERSION = 1

_PARTS = ("values", "first_moment", "second_moment", "adam_steps")


def save(checkpoint: Fields, path: str | os.PathLike[str]) -> None:
    """Write a Checkpoint message's dict to `path`, atomically."""
    parameters = checkpoint["parameters"]
    tensors = {f"{part}/{item['name']}": np.asarray(item[part], order="C") for item in parameters for part in _PARTS}
    header = checkpoint | {"format_version": FORMAT_VERSION, "parameters": [item["name"] for item in parameters]}
    header["sha256"] = _hash_tensors(tensors)
    write_atomic(Path(path), safetensors.numpy.save(tensors, {"hedgerow": orjson.dumps(header).decode()}))


def load(path: str | os.PathLike[str]) -> Fields:
    """Read a Checkpoint message's dict. Raise `SchemaError` if the file is corrupt or has another format version."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header: Fields = orjson.loads((file.metadata() or {})["hedgerow"])
            if (version := header.pop("format_version")) != FORMAT_VERSION:
                raise SchemaError(str(path), f"has format version {version}, and this release reads {FORMAT_VERSION}")
            names = header["parameters"]
            tensors = {f"{part}/{name}": file.get_tensor(f"{part}/{name}") for name in names for part in _PARTS}
            digest = header.pop("sha256")
    except (safetensors.SafetensorError, orjson.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise SchemaError(str(path), f"is not a whole Hedgerow checkpoint ({error})") from None
    if digest != _hash_tensors(tensors):
        raise SchemaError(str(path), "is damaged: its tensors do not match their checksum")
    parameters = [{"name": name, **{part: tensors[f"{part}/{name}"] for part in _PARTS}} for name in names]
    return header | {"parameters": parameters}


def _hash_tensors(tensors: Fields) -> str:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.tobytes())
    return digest.hexdigest()
