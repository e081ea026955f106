"""Counts the tokens that this rank's experts get."""

from typing import Any


class Routing:
    """Reads only the shape of the experts' input, so it never waits for the device."""

    def __init__(self, chunks: list[Any]) -> None:
        self._calls = self._total = self._most = 0
        for chunk in chunks:
            for name, module in chunk.named_modules():
                if name.endswith("mlp.experts"):
                    module.register_forward_pre_hook(self._count)

    def _count(self, module: Any, inputs: tuple[Any, ...]) -> None:
        if inputs:
            tokens = inputs[0].shape[0]
            self._calls, self._total, self._most = (
                self._calls + 1,
                self._total + tokens,
                max(self._most, tokens),
            )

    def tokens(self) -> tuple[float, int] | None:
        """Returns the mean and the largest count for one layer and micro batch, or None without experts."""
        return (self._total / self._calls, self._most) if self._total else None
