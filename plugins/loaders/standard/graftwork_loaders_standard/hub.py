"""One commit of a Hub repository, downloaded file by file into the shared cache."""

import logging
from pathlib import Path

from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from graftwork.api import ConfigurationError, Source
from graftwork_loaders_standard.files import CONFIG, Files

logger = logging.getLogger("graftwork")


class Repository(Files):
    def __init__(self, source: Source, first: str = CONFIG) -> None:
        self._id = source.path
        self._cache = Path(source.download_dir).expanduser() if source.download_dir else None
        self._revision = source.revision
        # A snapshot's folder is named after its commit. Pinning that keeps a branch that moves
        # from mixing two versions, and lets cached files be used without asking the Hub.
        self._revision = self.fetch(first).parents[first.count("/")].name

    def has(self, name: str) -> bool:
        cached = try_to_load_from_cache(self._id, name, self._cache, self._revision)
        if cached is not None:
            return isinstance(cached, str)
        try:
            return file_exists(self._id, name, revision=self._revision)
        except OfflineModeIsEnabled:
            return False
        except Exception as error:  # Its class depends on the HTTP client.
            # An outage must not stop a cached model, which may well have no such file.
            logger.warning(
                "%s is taken to have no %s, as the Hub can't be asked (%s). If it has, start again "
                "later; if all its files are cached, set HF_HUB_OFFLINE=1.",
                self._id,
                name,
                type(error).__name__,
            )
            return False

    def fetch(self, name: str) -> Path:
        try:
            return Path(
                hf_hub_download(self._id, name, revision=self._revision, cache_dir=self._cache)
            )
        except Exception as error:
            raise ConfigurationError(self._explain(name, error)) from error

    def _explain(self, name: str, error: Exception) -> str:
        match error:
            case HFValidationError():
                return f"There is no directory {self._id}, and that is not the form of a Hub id."
            case GatedRepoError():
                return f"{self._id} is gated. Ask for access on the Hub, then run `hf auth login`."
            case RepositoryNotFoundError():
                return (
                    f"{self._id} is neither a directory nor a model on the Hub. "
                    "Check the spelling, or run `hf auth login` if the model is private."
                )
            case RevisionNotFoundError():
                return f"{self._id} has no branch, tag or commit {self._revision!r}."
            case RemoteEntryNotFoundError():
                return f"{self._id} has no {name} on the Hub."
            case LocalEntryNotFoundError():
                return (
                    f"{self._id} is not a directory, its {name} (revision "
                    f"{self._revision or 'main'}) is not in the cache, and the Hub can't be "
                    "reached. Check the spelling, the network and HF_HUB_OFFLINE."
                )
        return f"{self._id} is not a directory, and downloading its {name} failed: {error}"
