"""How a user's word for a device is matched, wherever one can be given."""

from __future__ import annotations

from collections.abc import Sequence


def matching(wish: str | int, devices: Sequence[tuple[str, str]]) -> list[int]:
    """Return the positions of the ``devices``, each a name and its platform's, that ``wish`` means.

    A number is a position. A text is part of a device's name or of its platform's, in any case.
    Devices that match by their own name come first.
    """
    if isinstance(wish, int):
        return [wish] if 0 <= wish < len(devices) else []
    part = wish.lower()
    found = [n for n, names in enumerate(devices) if any(part in name.lower() for name in names)]
    return sorted(found, key=lambda n: part not in devices[n][0].lower())
