"""A root file system in the making."""

import os
import shutil
from pathlib import Path, PurePosixPath

MAX_LINKS = 40


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, path: str) -> Path:
        """Follows links as the machine will. Many are absolute, and would lead out of the tree."""
        found, left, links = self.root, list(PurePosixPath("/", path).parts), 0
        while left:
            part = left.pop(0)
            if part == "/" or (part == ".." and found == self.root):
                found = self.root
            elif part == "..":
                found = found.parent
            elif (found / part).is_symlink():
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(f"the links at /{path} in the image go round in a circle")
                left[:0] = (found / part).readlink().parts
            else:
                found /= part
        return found

    def has(self, path: str) -> bool:
        return self.find(path).exists()

    def _vacated(self, path: str) -> Path:
        folder, name = os.path.split(path)
        place = self.find(folder) / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_dir() and not place.is_symlink():
            place.rmdir()
        place.unlink(missing_ok=True)
        return place

    def write(self, path: str, text: str, mode: int = 0o644) -> None:
        place = self._vacated(path)
        place.write_text(text, encoding="utf-8")
        place.chmod(mode)

    def copy(self, file: Path, path: str) -> None:
        """Into the folder, if `path` ends in a slash."""
        place = self._vacated(path + file.name if path.endswith("/") else path)
        shutil.copyfile(file, place)
        place.chmod(0o755 if file.stat().st_mode & 0o100 else 0o644)

    def overlay(self, folder: Path, path: str = "") -> None:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                self.copy(file, f"{path}/{file.relative_to(folder)}")

    def link(self, path: str, target: str) -> None:
        self._vacated(path).symlink_to(target)

    def enable(self, *units: str, target: str = "multi-user") -> None:
        for unit in units:
            self.link(f"etc/systemd/system/{target}.target.wants/{unit}", self._unit(unit))

    def mask(self, *units: str) -> None:
        for unit in units:
            self.link(f"etc/systemd/system/{unit}", "/dev/null")

    def _unit(self, name: str) -> str:
        path = f"/usr/lib/systemd/system/{name}"
        self.find(path).stat()
        return path
