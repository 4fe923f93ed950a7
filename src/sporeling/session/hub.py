"""Models on the Hugging Face Hub. `huggingface_hub` downloads them, and keeps them in its own cache."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from sporeling.errors import ModelError, UnsupportedError

_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?/(?P<file>[^/].*)"
)


class HubFile:
    """A downloaded file, at `path`."""

    def __init__(self, address: str) -> None:
        rest = address.replace(os.sep, "/").removeprefix("hf:").lstrip("/")
        self.address = f"hf://{rest}"
        parts = _ADDRESS.fullmatch(rest)
        if parts is None or not {"", ".", ".."}.isdisjoint(parts["file"].split("/")):
            raise ModelError(
                f"{self.address}: expected hf://OWNER/REPOSITORY/FILE or hf://OWNER/REPOSITORY@REVISION/FILE"
            )
        self._kind, self._repository, self._file = parts["kind"], parts["repository"], PurePosixPath(parts["file"])
        try:
            self.path = self._download(self._file, parts["revision"] and unquote(parts["revision"]))
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.address}: {error}") from error.__cause__

    def fetch_beside(self, location: str) -> None:
        """Download a data file from the model's own commit, wherever its branch has moved since."""
        snapshot = Path(self.path).parents[len(self._file.parts) - 1]
        self._download(self._file.parent / location, snapshot.name)

    def _download(self, file: PurePosixPath, revision: str | None) -> str:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise UnsupportedError("this needs huggingface_hub: pip install 'sporeling[hub]'") from None
        try:
            return hf_hub_download(self._repository, str(file), repo_type=self._kind, revision=revision)
        except Exception as error:  # its own errors, those of its HTTP library, and the disk's
            raise ModelError(f"cannot download {str(file)!r}: {' '.join(str(error).split())}") from error
