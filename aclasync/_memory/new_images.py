"""Gives the images of a storage new driver objects, as that comes back to the device."""

from __future__ import annotations

from collections.abc import Callable

from .._backend.protocol import ImageSlot, ImageSpec, Memory, Window
from .._core.command import Step
from .._engine.steps import ThreadLimit, ThreadStep
from .pool import NO_MEMORY
from .storage import Storage


class NewImages(ThreadStep):
    """The first step of a return, before the ``upload``. ``create`` is for a worker to call."""

    def __init__(
        self,
        limit: ThreadLimit,
        create: Callable[[ImageSpec, Window | None], Memory],
        storage: Storage,
        upload: Step,
    ) -> None:
        super().__init__(limit)
        assert storage.block is not None
        self._create = create
        self._storage = storage
        self._images = list(storage.images)
        self._memory = storage.block.memory
        self._upload = upload
        self._made: dict[ImageSlot, Memory] = {}

    def run(self) -> None:
        for image in self._images:
            if image in self._made:  # This is a second attempt.
                continue
            if image.span is not None:
                self._made[image] = self._create(image.spec, Window(self._memory, *image.span))
            elif self._memory is NO_MEMORY:
                self._made[image] = self._create(image.spec, None)
            else:  # The pool had one.
                self._made[image] = self._memory

    def sequel(self) -> Step:
        self.release()
        return self._upload

    def release(self) -> None:
        """Even after a failure the storage gets them, and gives them back as it leaves again."""
        while self._made:
            self._storage.fill_image(*self._made.popitem())
