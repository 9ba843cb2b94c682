"""Finds what ModelOpt's calibration has made of a checkpoint, or has it made and keeps it."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

from graftwork.api import ConfigurationError, ModelConfig
from graftwork_hardware_host.directories import user_cache
from graftwork_loaders_standard.files import changed
from graftwork_loaders_standard.loaders import FileLoader
from graftwork_quantization_standard.digests import file_digest

logger = logging.getLogger("graftwork")

_EDITION = 1
"""Raise it when `calibration.py` would give other weights."""


class Export:
    """To make one may take a calibration. `path` is then the file of its weights."""

    def __init__(self, plain: FileLoader, config: ModelConfig, recipe: str) -> None:
        self._plain, self._context = plain, plain.context
        self._config = config
        self._recipe = recipe
        self._root = (plain.context.cache_dir or user_cache()) / "modelopt"
        self.path = self._find_or_make() / "model.safetensors"

    def fingerprint(self) -> str:
        return f"{self.path.parent.name}, with the hash {self._digest(self.path)[:12]}"

    def _find_or_make(self) -> Path:
        folder = self._root / self._recipe
        directory = folder / self._key()
        try:
            if not directory.exists():
                folder.mkdir(parents=True, exist_ok=True)
                with directory.with_suffix(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)  # One rank calibrates, and the others wait.
                    if not directory.exists():
                        self._calibrate(directory)
        except OSError as error:
            raise ConfigurationError(
                f"The calibrated weights can't be kept in {folder}: {error.strerror}. "
                "Set cache_dir to a writable directory."
            ) from error
        return directory

    def _key(self) -> str:
        """Of every byte, as fingerprints may miss an edit and so bring back the older weights."""
        values = {k: v for k, v in self._config.values.items() if not k.startswith("_")}
        digests = list(map(self._digest, self._plain.shard_paths()))
        text = json.dumps([_EDITION, values, digests], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def _digest(self, path: Path) -> str:
        return file_digest(path, self._root / "digests")

    def _calibrate(self, directory: Path) -> None:
        """In a child, which gives all its memory back and keeps ModelOpt's patches to itself."""
        source, log = self._context.source, directory.with_suffix(".log")
        unfinished = directory.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        job = {
            "path": os.path.expanduser(source.path),
            "hub": {
                "revision": source.revision,
                "cache_dir": source.download_dir and os.path.expanduser(source.download_dir),
                "trust_remote_code": source.trust_remote_code,
            },
            "overrides": dict(self._context.config_overrides),
            "recipe": self._recipe,
            "output": str(unfinished),
        }
        logger.info("Calibrating %s as %s, once. %s follows it.", source.path, self._recipe, log)
        command = [sys.executable, "-P", "-m", f"{__package__}.calibration", json.dumps(job)]
        with log.open("w") as output:
            # The child ends when this pipe does, so that it can't outlive a killed engine.
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
            with child.stdin or output:
                status = child.wait()
        if status:
            shutil.rmtree(unfinished, ignore_errors=True)
            *_, last = ["", *log.read_text(errors="replace").strip().splitlines()]
            cause = last if status > 0 else f"it got signal {-status}, perhaps for want of memory"
            raise ConfigurationError(
                f"ModelOpt failed to calibrate {source.path} as {self._recipe}: {cause} (see {log})"
            )
        if self._key() != directory.name:  # The child may have read other weights than were hashed.
            shutil.rmtree(unfinished, ignore_errors=True)
            raise changed(source.path)
        unfinished.rename(directory)
        logger.info("%s is now a checkpoint that needs neither the option nor ModelOpt.", directory)
        if any(".experts." in name for name in self._config.stored_tensors()):
            logger.warning("ModelOpt's AWQ leaves out routed experts, so they are only rounded.")
