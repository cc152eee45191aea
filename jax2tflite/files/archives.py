"""Zips a folder."""

import shutil
import zipfile
from pathlib import Path


def pack(folder: Path, output: Path) -> None:
    """A zip of the folder's files, without dates or owners. It is uncompressed, since weights do not compress."""
    with zipfile.ZipFile(output, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            member = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            member.file_size, member.external_attr = path.stat().st_size, 0o100644 << 16
            with path.open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
