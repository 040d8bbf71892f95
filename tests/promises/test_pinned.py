"""What a release stored is never edited: it stands for the files and the programs that users have."""

import hashlib

import pytest

from tests.promises.examples import STORED

# A new release adds four lines. No line ever changes.
DIGESTS = {
    "0.1.0": "c73a676a6d418c3de7a064889567cbf7116611af579cb2f340a6e8e4d8d66dc8",
    "0.1.0-runs": "952d4d496bbab6bfd9b80b94d42389ec09a5ed7a23a57a9a73ab1a8e5309b9c1",
    "0.2.0.dev0": "230aee1f0954d1c0b0e7b0e0f8d4a8e63e911a9527c480d86da1ff73a85e650d",
    "0.2.0.dev0-comparison": "ed2e0e0d9651f10fd35345013888f865fd547446dda802a67aa7885dcab28f95",
    "0.2.0.dev0-multilabel": "30b45aa46dfe68ecc0bcf70dc15b5fae6e1cc8fef3aaf3006209a44be34df2b9",
    "0.2.0.dev0-export": "0934aa89c7a9908b753e431951a5ec1d1bcdbce4255a5e91085fc860517ac529",
    "0.2.0": "9734a8523206bd3550693b8396f4f69f58be077f4e4d0f98285ca04402f8f8fa",
    "0.2.0-runs": "61df11adbebc6f6f3bc6d19576e475a5f9a9de9bda496cec3ce510e32e84e039",
    "0.2.0-features": "b20a180200dad88a787b1d3d1e2ec09bdff62baf15e131e74c89d134556fb2c7",
    "0.3.0.dev0": "963b3a2e61fcd2132e2e1f41aabe2dd9b1aebf5a75400cfebf6c48fb5ec180df",
    "0.3.0": "0b606c1b584442b7c21fe3d3da9f745e9274e4a154852913ffde2a06580bd6ab",
    "0.3.0-runs": "1e8154342f1ef17bcc5a6b838c4aa6fb5e5e9be2ae563917a7e33373d91178db",
    "0.3.0-features": "45504507a4e38e4c18f8c9ff6d978dcae0a117b53abca62a37edeccb3f2f4d9d",
    "0.3.0-no-masks": "b7b943fa5441ad5c5336e0ada7f80401b1e2452c164f020e84517de2306d5d47",
}


def digest(folder):
    """Of every file's path and contents."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("[!.]*") if path.is_file()}
    lines = (f"{hashlib.sha256(files[name].read_bytes()).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


@pytest.mark.parametrize("name", sorted({*DIGESTS, *(p.name for p in STORED.iterdir() if p.is_dir())}))
def test_the_stored_examples_are_untouched(name):
    found = digest(STORED / name)
    assert name in DIGESTS, f"pin the new folder in DIGESTS, as {found}"
    assert found == DIGESTS[name], f"stored/{name} has changed; restore it from git"
