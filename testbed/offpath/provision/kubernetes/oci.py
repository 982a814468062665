"""OCI images, made without a container engine. The same files always give the same digests."""

import gzip
import hashlib
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from offpath.base import archive

MEDIA = "application/vnd.oci.image."


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@dataclass(frozen=True)
class Blob:
    media_type: str
    content: bytes

    @classmethod
    def of(cls, kind: str, **fields: object) -> "Blob":
        media_type = f"{MEDIA}{kind}.v1+json"
        head = {} if kind == "config" else {"schemaVersion": 2, "mediaType": media_type}
        return cls(media_type, json.dumps(head | fields).encode())

    @cached_property
    def digest(self) -> str:
        return _digest(self.content)

    def descriptor(self, **more: object) -> dict[str, Any]:
        size = len(self.content)
        return {"mediaType": self.media_type, "digest": self.digest, "size": size, **more}


class Layer:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` gives the source of each path in the image."""
        packed = archive.pack({name.lstrip("/"): files[name] for name in sorted(files)})
        self.unpacked_digest, self.unpacked_size = _digest(packed), len(packed)
        # Higher levels take several times as long, for a tenth less.
        self.blob = Blob(f"{MEDIA}layer.v1.tar+gzip", gzip.compress(packed, 1, mtime=0))


class Image:
    def __init__(
        self, name: str, layers: Mapping[str, Sequence[Layer]], command: Sequence[str] = ()
    ) -> None:
        """`name` is `REGISTRY/REPOSITORY:TAG`, and `layers` are by architecture."""
        self.name = name
        #: Configurations and layers.
        self.blobs: list[Blob] = []
        #: One for each architecture, and then their index if there are several.
        self.manifests: list[Blob] = []
        entries = []
        for architecture, own in layers.items():
            platform = {"os": "linux", "architecture": architecture}
            config = Blob.of(
                "config",
                config={"Env": ["PATH=/usr/bin"], "Cmd": list(command)},
                rootfs={"type": "layers", "diff_ids": [it.unpacked_digest for it in own]},
                **platform,
            )
            listed = [it.blob.descriptor() for it in own]
            self.blobs += [config, *(it.blob for it in own)]
            self.manifests.append(Blob.of("manifest", config=config.descriptor(), layers=listed))
            entries.append(self.manifests[-1].descriptor(platform=platform))
        if len(entries) > 1:
            self.manifests.append(Blob.of("index", manifests=entries))

    def write(self, file: BinaryIO) -> None:
        """As an OCI archive, which `ctr images import`, k3s and skopeo read."""
        names = {
            "io.containerd.image.name": self.name,
            "org.opencontainers.image.ref.name": self.name.rpartition(":")[2],
        }
        top = self.manifests[-1].descriptor(annotations=names)
        members = {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": Blob.of("index", manifests=[top]).content,
        }
        for blob in [*self.manifests, *self.blobs]:
            members[f"blobs/{blob.digest.replace(':', '/')}"] = blob.content
        with tarfile.open(fileobj=file, mode="w") as tar:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
