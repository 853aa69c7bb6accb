"""Whatever people do in a run, saving, overwriting and pruning keep every byte that is theirs."""

import contextlib
import json
import os
import random
import re
import shutil
import stat
import subprocess
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

import tiepoint
from runs import LARGE, eventually, leftovers, save, serving, state, unprivileged

MANIFEST = "tiepoint.json"
NAMES = ["best", "last", *(f"step-{number}" for number in range(6))]
FILES = [
    "notes.txt", "eval/scores.json", "state/notes.txt", "config.json", "config.json.replaced",
    "docs", "docs/card.md", "docs/card.md/draft", "ema", "ema/model.safetensors",
    "model.safetensors", "model.safetensors.index.json", "model-00001-of-00002.safetensors",
]  # fmt: skip
FOLDER = ("folder",)


class Save(NamedTuple):
    run: str
    name: str
    order: int
    files: dict


def describe(path):
    if path.is_symlink():
        return ("link", os.readlink(path))
    if path.is_dir():
        return FOLDER
    return ("file", path.stat().st_size, zlib.crc32(path.read_bytes())) if path.exists() else None


def contents(folder):
    """Everything below a folder, by path. Links are not followed."""
    found = {}
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode == 0:
        folder.chmod(0o700)
    for path in folder.iterdir():
        if path.name != ".tiepoint":
            found[path] = describe(path)
            if found[path] == FOLDER:
                found |= contents(path)
    if mode == 0:
        folder.chmod(mode)
    return found


def is_within(path, folder):
    return path.parts[: len(folder.parts)] == folder.parts


def is_renamed(path, original):
    """Whether one component has been given the ending of a file that was in the way."""
    return len(path.parts) == len(original.parts) and all(
        re.fullmatch(re.escape(old) + r"(\.replaced(-\d+)?)*", new)
        for new, old in zip(path.parts, original.parts, strict=True)
    )


class History:
    """One run, another beside it, a folder outside both, and a model of what is ours in them."""

    def __init__(self, top, seed, target):
        self.top, self.target, self.random = top, target, random.Random(seed)
        self.run, self.other, self.outside = top / "run", top / "other", top / "outside"
        self.keep_last = self.random.randint(1, 3)
        self.saves, self.pins, self.log = {}, set(), []
        self.outside.mkdir(parents=True)
        self.run.mkdir()
        for name in NAMES[1:4]:
            save(self.other, name, value=self.random.random(), files={"docs/card.md": name})
            self.record(self.other / name)

    def record(self, folder):
        listed = [file["path"] for file in json.loads((folder / MANIFEST).read_text())["files"]]
        files = {folder_path: describe(folder / folder_path) for folder_path in [*listed, MANIFEST]}
        self.saves[files[MANIFEST]] = Save(folder.parent.name, folder.name, len(self.saves), files)

    def save_in(self, folder, tree):
        return self.saves.get(tree.get(folder / MANIFEST))

    def own(self, tree):
        """The names of the run's own commits, oldest first."""
        saves = {name: self.save_in(self.run / name, tree) for name in NAMES}
        ours = [one for name, one in saves.items() if one and one[:2] == ("run", name)]
        return [one.name for one in sorted(ours, key=lambda one: one.order)]

    def pick(self, *runs):
        """A real folder that holds a manifest."""
        folders = [path for run in runs for path in sorted(run.glob("[!.]*"))]
        found = [f for f in folders if not f.is_symlink() and os.path.isfile(f / MANIFEST)]
        return self.random.choice(found) if found else self.outside

    def free_name(self):
        free = [name for name in NAMES if not os.path.lexists(self.run / name)]
        return self.run / self.random.choice([*free, f"extra-{len(self.log)}"])

    def link(self, path, to):
        path.symlink_to(self.random.choice([to, os.path.relpath(to, path.parent)]))

    # What people do.

    def add_file(self):
        path = self.pick(self.run) / self.random.choice(FILES)
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as file:
                file.write(self.random.randbytes(20))
        return path

    def add_plain_folder(self):
        path = self.free_name()
        path.mkdir()
        (path / "model.safetensors").write_bytes(self.random.randbytes(20))
        return path

    def add_unreadable_folder(self):
        path = self.random.choice([self.run, self.pick(self.run)]) / f"logs-{len(self.log)}"
        path.mkdir()
        (path / "events").write_bytes(self.random.randbytes(20))
        path.chmod(0)
        return path

    def edit_file(self):
        folder = self.pick(self.run)
        files = [folder / name for name in FILES if os.path.isfile(folder / name)]
        for path in self.random.sample(files, min(2, len(files))):
            before = path.stat()
            with open(path, "r+b") as file:
                file.seek(before.st_size - 4)
                file.write(self.random.randbytes(4))
            if self.random.random() < 0.5:
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return folder

    def add_link(self):
        path = self.random.choice([self.free_name(), self.pick(self.run) / f"l-{len(self.log)}"])
        to = self.random.choice([self.pick(self.run, self.other), self.outside / "nothing"])
        self.link(path, to)
        return path, to

    def move_out_and_link(self):
        folder = self.pick(self.run)
        entry = self.random.choice(["", "state", "docs", "ema", "model.safetensors", MANIFEST])
        path, to = folder / entry, self.outside / f"moved-{len(self.log)}"
        if folder != self.outside and os.path.lexists(path):
            path.rename(to)
            self.link(path, to)
        return path

    def copy(self):
        source, how = (
            self.pick(self.run, self.other),
            self.random.choice(["-r", "-a", "-rs", "-al"]),
        )
        to = self.run / source.name
        if os.path.lexists(to) or self.random.random() < 0.5:
            to = self.free_name()
        # It fails for an unreadable subfolder, and copies the rest.
        subprocess.run(["cp", how, source, to], stderr=subprocess.DEVNULL)
        return how, source, to

    def rename(self):
        source, to = self.pick(self.run), self.free_name()
        if source != self.outside:
            source.rename(to)
        return source, to

    def pin(self):
        name = self.random.choice(NAMES)
        pinning = name not in self.pins and len(self.pins) < 2
        with contextlib.suppress(tiepoint.NotFoundError):
            (self.ckpt.pin if pinning else self.ckpt.unpin)(name)
            (self.pins.add if pinning else self.pins.discard)(name)
        return name

    # What Tiepoint does.

    def save(self):
        name, choose = self.random.choice(NAMES), self.random.choice
        folder, before = self.run / name, contents(self.top)
        own, is_free = self.own(before), folder not in before
        model = state(self.random.random(), choose([4, 4, LARGE])) | {"v": state(1)["w"]}
        options = {
            "files": choose([None, {"config.json": "{ }  "}, {"docs/card.md": "A card"}]),
            "parts": choose([None, {"ema": state(self.random.random())}]),
            "max_file_size": choose([None, 16]),
        }
        self.warnings.clear()
        try:
            self.ckpt.save(name, model, overwrite=True, **options)
        except tiepoint.Error as error:
            assert not is_free and (name not in own or name in self.pins), error
            self.check(before)
            return name, "refused"
        assert is_free or name not in self.pins
        self.pins.discard(name)
        self.record(folder)
        order = [*(one for one in own if one != name), name]
        pruned = [self.run / one for one in order[: -self.keep_last] if one not in self.pins]
        assert eventually(lambda: not any(os.path.lexists(one / MANIFEST) for one in pruned))
        self.check(before, retired=[folder, *pruned], overwritten=folder)
        self.ckpt.verify(name)
        return name, pruned

    def delete(self):
        name, before = self.random.choice(NAMES), contents(self.top)
        folder = self.run / name
        for path, what in before.items():
            if what == FOLDER and is_within(path, folder):
                path.chmod(0o755)  # As for `rm -r`.
        try:
            self.ckpt.delete(name)
        except tiepoint.Error as error:
            assert name not in self.own(before) or name in self.pins, error
            self.check(before)
            return name, "refused"
        assert name not in self.pins and not os.path.lexists(folder)
        self.check({path: what for path, what in before.items() if not is_within(path, folder)})
        return name

    def check(self, before, retired=(), overwritten=None):
        assert eventually(lambda: not leftovers(self.run)), (leftovers(self.run), self.messages())
        after, theirs = contents(self.top), dict(before)
        for folder in retired:
            old = self.save_in(folder, before)
            for name, what in old.files.items() if old else ():
                path = folder / name
                if before.get(path) == what:
                    del theirs[path]
                    assert folder == overwritten or path not in after, f"{path} was not pruned"
                for parent in path.parents:
                    if is_within(parent, folder) and theirs.get(parent) == FOLDER:
                        del theirs[parent]
        for path, what in theirs.items():
            if after.get(path) != what:
                assert overwritten and is_within(path, overwritten), f"{path} was lost"
                assert any(
                    found == what and is_renamed(other, path) for other, found in after.items()
                ), f"{path} was lost"
                assert eventually(lambda: ".replaced" in self.messages()), f"{path}: no warning"

    def messages(self):
        self.ckpt.wait()
        return "\n".join(str(warning.message) for warning in self.warnings)

    def play(self, steps):
        actions = [
            *[self.save] * 9, *[self.add_file] * 4, *[self.edit_file, self.copy, self.delete] * 2,
            self.add_plain_folder, self.add_unreadable_folder, self.add_link,
            self.move_out_and_link, self.rename, self.pin,
        ]  # fmt: skip
        with (
            warnings.catch_warnings(record=True) as self.warnings,
            tiepoint.Checkpointer(self.target, keep_last=self.keep_last, timeout=60) as self.ckpt,
        ):
            warnings.simplefilter("always")
            for action in self.random.choices(actions, k=steps):
                self.log.append(action.__name__)
                self.log[-1] += f" {action()}"


def play(root, route, first, count):
    for seed in range(int(first), int(first) + int(count)):
        top = Path(root, str(seed))
        with serving(top) if route == "served" else contextlib.nullcontext(top) as start:
            history = History(top, seed, f"{start}/run")
            try:
                history.play(50)
            except Exception as error:
                steps = "\n".join(history.log).replace(f"{top}/", "")
                raise AssertionError(f"seed {seed}:\n{steps}") from error
        subprocess.run(["chmod", "-R", "u+rwX", top], check=True)
        shutil.rmtree(top)


@pytest.mark.parametrize(("route", "first_seed"), [("folder", 0), ("served", 1000)])
def test_no_byte_of_anybody_else_is_lost(tmp_path, route, first_seed):
    unprivileged(play, tmp_path, route, first_seed, 8)
