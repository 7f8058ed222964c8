"""What pins the two promises is only ever added to."""

import hashlib

from tests.helpers.processes import REPOSITORY

PROMISED = REPOSITORY / "tests/promised"
CHECKSUMS = PROMISED.with_name("promised.sha256")  # in the format of `sha256sum`, run in the promised folder


def test_every_promised_file_is_listed_and_unchanged():
    listed = {name: digest for digest, name in (line.split("  ", 1) for line in CHECKSUMS.read_text().splitlines())}
    files = (path for path in PROMISED.rglob("*") if path.is_file())
    found = {str(path.relative_to(PROMISED)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    assert found == listed
