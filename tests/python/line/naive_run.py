"""A run as the manual describes it, kept as a tree of commits. It shares no idea with the code."""

import dataclasses
import itertools


@dataclasses.dataclass(eq=False)
class Node:
    """A commit, or with `accepts`, a rollback."""

    parent: "Node | None"
    step: int = 0
    kind: str = "finite"
    has_state: bool = False
    judged_diverged: bool = False
    rescued: bool = False
    accepts: "Node | None" = None


@dataclasses.dataclass(eq=False)
class Entry:
    """A folder. `name` is None where a suffix with a sequence number follows `stem`."""

    name: str | None
    commit: Node
    stem: str = ""
    is_copy: bool = False
    pinned: bool = False


class NaiveRun:
    def __init__(self, can_overwrite):
        self.can_overwrite = can_overwrite
        self.head = None
        self.commits = []
        self.entries = []

    def _chain(self):
        node = self.head
        while node is not None:
            yield node
            node = node.parent

    def is_abandoned(self, commit):
        return commit not in self._chain()

    def is_target(self, commit):
        return any(node.accepts is commit for node in self._chain())

    def is_diverged(self, commit):
        return commit.judged_diverged and not self.is_target(commit)

    def is_sound(self, commit):
        return not self.is_abandoned(commit) and not self.is_diverged(commit)

    def order(self, commit):
        return self.commits.index(commit)

    def listing(self):
        return sorted(self.entries, key=lambda one: (self.order(one.commit), not one.is_copy))

    def line(self):
        """Its commits, in order."""
        live = [one for one in self.listing() if not self.is_abandoned(one.commit)]
        own = [one for one in live if not one.is_copy or self.is_target(one.commit)]
        return list(dict.fromkeys(one.commit for one in own or live))

    def latest(self, with_state=False):
        sound = [*filter(self.is_sound, self.line())]
        sound = sound or [one.commit for one in self.listing() if self.is_sound(one.commit)]
        return next((one for one in reversed(sound) if one.has_state or not with_state), None)

    def find(self, name):
        return next((one for one in self.entries if one.name == name), None)

    def refuses(self, name, overwrite):
        old = self.find(name)
        if old is None or not self.is_sound(old.commit):
            return False
        return not (overwrite and self.can_overwrite) or old.pinned

    def commit(self, name, step, kind, has_state, *, by_trainer, keep_last, rescued=False):
        last = self.latest()
        diverged = kind != "finite" and (
            kind != last.kind if last else (by_trainer or has_state) and kind == "nan"
        )
        if rescued:
            endings = itertools.chain(
                ["", "-rescued"], (f"-rescued-{n}" for n in itertools.count(2))
            )
            name = next(name + one for one in endings if not self.refuses(name + one, False))
        new = Entry(name, Node(self.head, step, kind, has_state, diverged, rescued))
        old = self.find(name)
        if old is not None and not self.is_sound(old.commit):
            old.name, old.stem = None, name
        elif old is not None and diverged:
            new.name, new.stem = None, name
        elif old is not None:
            self.entries.remove(old)
        self.head = new.commit
        self.commits.append(new.commit)
        self.entries.append(new)
        if rescued or keep_last:
            self._prune(None if rescued else keep_last)
        return new

    def roll_back(self, commit):
        self.head = Node(commit, accepts=commit)

    def _prune(self, keep_last):
        own = [one for one in self.listing() if not one.is_copy]
        sound = [one.commit for one in own if self.is_sound(one.commit)]
        saves = [commit for commit in sound if not commit.rescued]
        kept = {*sound[-1:], *[commit for commit in sound if commit.has_state][-1:]}
        kept |= set(saves[-keep_last:] if keep_last else saves)
        for commit in (one.commit for one in own if not self.is_sound(one.commit)):
            newer = sum(self.order(save) > self.order(commit) for save in saves)
            if not keep_last or newer < keep_last:
                kept.add(commit)
        line = [one.commit for one in own if not self.is_abandoned(one.commit)]
        for three in zip(line, line[1:], line[2:], strict=False):
            if all(map(self.is_diverged, three)) and (keep_last or three[1].rescued):
                kept.discard(three[1])
        self.entries = [e for e in self.entries if e.is_copy or e.pinned or e.commit in kept]
