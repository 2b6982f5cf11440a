"""Images that are related as task images are: a base layer in common, and packages from one pool."""

import hashlib
import io
import json
import random
import tarfile
from pathlib import Path

POOL, PACKAGES_PER_IMAGE, FILES_PER_PACKAGE = 400, 8, 12
OCI = "application/vnd.oci.image"

Descriptor = dict[str, object]


def write_layout(folder: Path, count: int) -> list[str]:
    """Writes an OCI layout, and returns its tags."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(kind: str, content: bytes) -> Descriptor:
        digest = hashlib.sha256(content).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(content)
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    base = blob("layer.v1.tar", layer([f"base-{number}" for number in range(10)]))
    tags, manifests = [f"task-{number}" for number in range(count)], []
    for tag in tags:
        packages = [
            f"package-{n}" for n in sorted(random.Random(tag).sample(range(POOL), PACKAGES_PER_IMAGE))
        ]
        layers = [base, blob("layer.v1.tar", layer([*packages, tag]))]
        rootfs = {"type": "layers", "diff_ids": [each["digest"] for each in layers]}
        config = blob(
            "config.v1+json", json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
        )
        manifest = blob(
            "manifest.v1+json", json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
        )
        manifests.append(manifest | {"annotations": {"org.opencontainers.image.ref.name": tag}})
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return tags


def layer(packages: list[str]) -> bytes:
    """A package's files depend only on its name. They have 1 to 256 KB that do not compress."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as tar:
        for package in packages:
            source = random.Random(package)
            for number in range(FILES_PER_PACKAGE):
                entry = tarfile.TarInfo(f"{package}/{number}")
                entry.size = int(2 ** source.uniform(10, 18))
                tar.addfile(entry, io.BytesIO(source.randbytes(entry.size)))
    return output.getvalue()
