import hashlib

from keystitch.models.bundle import content_fingerprint


def test_weights_have_one_fingerprint_in_the_hubs_cache_and_in_a_copy(tmp_path):
    for name in ("blobs", "snapshot", "copy"):
        (tmp_path / name).mkdir()
    blob = tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.write_bytes(b"weights")
    (tmp_path / "snapshot/model.safetensors").symlink_to(blob)
    (tmp_path / "copy/model.safetensors").write_bytes(b"weights")
    assert content_fingerprint([tmp_path / "snapshot"]) == content_fingerprint([tmp_path / "copy"])
    (tmp_path / "copy/model.safetensors").write_bytes(b"others!")
    assert content_fingerprint([tmp_path / "snapshot"]) != content_fingerprint([tmp_path / "copy"])
