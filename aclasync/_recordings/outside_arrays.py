"""Which bytes of the host arrays outside a recorded function each call must compare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from .._core.types import MIB, NDArray, format_bytes
from .._memory.reach import owner_of
from .._resources.interception import cannot_record
from .operations import Upload
from .outside import Computed, Contents, Name, Outside

_SMALL = MIB
_MOST_COMPARED = 256 * MIB


class OutsideArrays:
    """What the function uploads is always compared, which costs less than the upload itself.

    So is all of any other array that it names, unless that is large, and either is read-only or has
    parts that are uploaded.
    """

    def __init__(self, outside: Outside, uploads: Sequence[Upload]) -> None:
        self._outside = outside
        self._uploaded = {id(owner_of(upload.array)) for upload in uploads}
        self._names: dict[int, Name] = {}  # of the owners of large arrays that are uploaded
        self._compared: dict[int, object] = {}  # by their ids
        self._forms: dict[int, Contents] = {}  # These serve where the bytes are not compared.
        self._large_bytes = 0

    def watch_form(self, name: Name, value: object, get: Callable[[], NDArray]) -> None:
        """Watch an array's shape and dtype, from `finish` on."""
        self._forms.setdefault(id(value), Contents(name, get, is_form_only=True))

    def finish(self) -> None:
        for key, check in self._forms.items():
            if key not in self._compared:
                self._outside.add(check)
        self._forms.clear()

    def watch_named(self, name: Name, value: object, get: Callable[[], object]) -> None:
        """Watch an array that shows its memory. ``get`` gives it, or a new one like it."""

        needs_gradients = getattr(value, "requires_grad", False)

        def array_now() -> NDArray:
            now: Any = get()
            # NumPy can see a torch tensor that needs gradients only once it is detached.
            return np.asarray(now.detach() if needs_gradients else now)

        try:
            array = array_now()
        except Exception:  # NumPy has no dtype for it.
            return
        self.watch_form(name, value, array_now)
        if array.dtype.hasobject:
            self._outside.add(Computed(name, lambda: array_now().tolist(), array.tolist()))
            return
        if isinstance(value, np.ma.MaskedArray):
            self._outside.add(Contents(name, lambda: np.ma.getmaskarray(cast("NDArray", get()))))
        if array.nbytes > _SMALL:
            if id(owner := owner_of(array)) in self._uploaded:
                self._names.setdefault(id(owner), name)
                return
            array = owner if isinstance(owner, np.ndarray) and not array.flags.writeable else array
            if not array.flags.writeable:
                flag = name.plus(".flags.writeable")
                self._outside.watch(flag, lambda: array.flags.writeable, False)
                return
            self._count_large(name, array_now().nbytes)
        self._compared[id(value)] = value
        self._outside.add(Contents(name, array_now))

    def _count_large(self, name: Name, nbytes: int) -> None:
        self._large_bytes += nbytes
        if self._large_bytes > _MOST_COMPARED:
            raise cannot_record(
                f"with {name} each call would compare over {format_bytes(_MOST_COMPARED)} of "
                "arrays to see that they have not changed: compute what it needs of them before, "
                "or make them read-only"
            )

    def watch_uploaded(self, first: Upload, second: Upload) -> None:
        """Take the same upload in two calls. Memory that both have found is from outside."""
        owner = id(owner_of(second.array))
        is_compared = owner in self._compared or id(second.given) in self._compared
        if is_compared or not np.may_share_memory(first.array, second.array):
            return
        # To keep a view of a bytearray, rather than the object, would forbid resizing it.
        source = second.given if second.given is first.given else second.array
        name = self._names.get(owner, f"the array that it uploads at {second.line}")
        self._compared[id(source)] = source
        self._outside.add(Contents(name, partial(np.asarray, source)))
