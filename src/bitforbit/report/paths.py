"""Removes folders from absolute paths, because reports get shared and folders name users and projects."""

import os
import re

# A root that starts a word, so that "and/or", "1/s" and web addresses are left alone.
_ROOT = re.compile(r"""(?<![^\s"'`(\[{<=@,;:|])(?:(?:file://)?/(?!/)|[A-Za-z]:[\\/]+|\\\\+)""")
_FOLDER = re.compile(r"([^\\/\n]{1,255})[\\/]+(?=[^\s\\/])")
_ENDS_A_PATH = re.compile(r"""[\s"'`,;|<>]""")


def names_only(text: str) -> str:
    """Return the text with each absolute path cut down to its last name."""
    kept, position = [], 0
    while root := _ROOT.search(text, position):
        end = root.end()
        while (folder := _FOLDER.match(text, end)) and (
            # Only the file system can tell a space within a folder's name from the end of the path.
            not _ENDS_A_PATH.search(folder[1]) or _is_local_folder(text[root.start() : folder.end()])
        ):
            end = folder.end()
        kept.append(text[position : root.start() if end > root.end() else end])
        position = end
    return "".join(kept) + text[position:]


def _is_local_folder(path: str) -> bool:
    """Asking about a Windows share would contact its host."""
    return not path.startswith("\\") and os.path.isdir(path.removeprefix("file://"))  # noqa: PTH112 (never raises)
