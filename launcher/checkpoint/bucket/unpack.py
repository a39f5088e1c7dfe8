"""Turning a folder that was copied from a bucket into an ordinary run folder."""

from launcher.checkpoint import contents
from launcher.checkpoint.bucket.index import is_own_key, keys_of
from launcher.checkpoint.bucket.reading import packed_files, read
from launcher.checkpoint.bucket.transfer import FolderSource, download
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import INDEX, NO_INDEX, OBJECTS
from launcher.core.console import log
from launcher.core.errors import InputError


def unpack(folder: RunFolder) -> None:
    """Give each file its own name, and remove the objects, in one commit. It needs the lock."""
    root = folder.path
    files, damaged = dict(packed_files(root)), {}
    own_step = folder.status().global_step or 0
    copied_step = read(root, lambda opened: RunFolder(opened.path).status()).global_step
    if copied_step is not None and own_step > copied_step:
        raise InputError(
            f"{root}: holds a run at step {own_step}, and a bucket's copy of step "
            f"{copied_step}. Delete {INDEX} there to keep the former, or copy the bucket "
            "into an empty folder."
        )
    with folder.changing() as change:
        for name, entry in files.items():
            change.write(name, b"")
            if download(FolderSource(root), entry, change.staging / name) is None:
                log.warning("%s is damaged: check that all of %s was copied.", name, root / OBJECTS)
                damaged[name] = entry
        objects = (f"{OBJECTS}/{path.name}" for path in (root / OBJECTS).glob("*"))
        change.remove(set(filter(is_own_key, objects)) - keys_of(damaged))
        change.remove(contents.own_files(folder))  # of an earlier copy into this folder
        change.write(INDEX, NO_INDEX)
