"""Keeps a run's private folder out of what the stock Trainer uploads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import huggingface_hub
import transformers


def _ignoring(upload: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(upload)
    def upload_without(*given: Any, ignore_patterns: Any = None, **named: Any) -> Any:
        patterns = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
        return upload(*given, ignore_patterns=[*patterns, ".tiepoint*"], **named)

    return upload_without


@contextlib.contextmanager
def without_private_files() -> Iterator[None]:
    """The stock Trainer has its patterns built in."""
    is_function = hasattr(transformers.trainer, "upload_folder")  # as in transformers 4
    holder: Any = transformers.trainer if is_function else huggingface_hub.HfApi
    with mock.patch.object(holder, "upload_folder", _ignoring(holder.upload_folder)):
        yield
