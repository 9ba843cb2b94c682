"""The hashes by which a calibrated export is found again."""

import hashlib
import os
import time

import pytest

from graftwork.api import ConfigurationError
from graftwork_loaders_standard.fingerprints import fingerprint_file
from graftwork_quantization_standard import digests


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(2**20))
    return path


@pytest.fixture
def reads(monkeypatch):
    """The files that have been hashed whole."""
    seen, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda f, how: seen.append(f) or real(f, how))
    return seen


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -3600)


def assert_right(path, notes):
    assert digests.file_digest(path, notes) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_file_is_read_again_only_after_an_edit_however_well_hidden(weights, reads, settled):
    notes = weights.parent / "notes"
    assert_right(weights, notes)
    assert_right(weights, notes)
    assert len(reads) == 1

    before, fingerprint = weights.stat(), fingerprint_file(weights)
    with weights.open("r+b") as file:
        file.seek(5000)
        file.write(b"x")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # As if it had really settled.
        time.sleep(0.01)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint_file(weights) == fingerprint
    assert_right(weights, notes)


def test_a_file_that_was_just_written_is_not_noted(weights, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 3600)
    assert_right(weights, weights.parent / "notes")
    assert not (weights.parent / "notes").exists()


def test_notes_may_be_damaged_or_unwritable(weights, settled):
    assert_right(weights, notes := weights.parent / "notes")
    [note] = notes.iterdir()
    for damaged in (note.read_bytes()[:-1], b"\xff"):
        note.write_bytes(damaged)
        assert_right(weights, notes)
    assert_right(weights, note / "under a file")


def test_a_file_that_changes_as_it_is_hashed_is_refused(weights, monkeypatch):
    def hash_and_edit(file, how):
        weights.write_bytes(b"other")
        return hashlib.new(how)

    monkeypatch.setattr(hashlib, "file_digest", hash_and_edit)
    with pytest.raises(ConfigurationError, match="changed while it was read"):
        digests.file_digest(weights, weights.parent / "notes")
