"""Adding fields to a named tuple without changing what it unpacks into."""

from typing import Any, Self


class Extended:
    """Comes first among the bases. The added fields are class attributes, and last through `_replace`."""

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).having(**vars(self))  # type: ignore[misc]

    def having(self, **added: Any) -> Self:
        vars(self).update(added)
        return self
