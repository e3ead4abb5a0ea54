"""A list of observer callbacks whose exceptions do not propagate to the notifier."""

import logging
from collections.abc import Callable

_logger = logging.getLogger(__name__)


class CallbackList(list[Callable[[], object]]):
    def notify(self) -> list[Exception]:
        """Call every callback. Remove those that raise, and return their exceptions."""
        errors = []
        for callback in tuple(self):
            try:
                callback()
            except Exception as error:
                _logger.exception("A change callback raised an exception and was removed.")
                errors.append(error)
                self.discard(callback)
        return errors

    def discard(self, callback: Callable[[], object]) -> None:
        """Remove `callback` if it is present."""
        if callback in self:
            self.remove(callback)
