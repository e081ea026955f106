"""The outcome of starting a config on Megatron's own code, without a GPU."""

from typing import Literal

from autotune.records.result import StoredConfig
from autotune.schema import Record


class Start(Record):
    config: StoredConfig
    # "refused" is an error that Megatron, Transformer Engine or the user's script raised on purpose. Any
    # other failure may be a fault of this machine or a gap in a stand-in, and is "not started".
    status: Literal["started", "refused", "not started"]
    where: str = ""  # the code that ran and its releases, as a phrase
    reason: str = ""  # whole sentences on why it was refused or not started
    left_out: tuple[str, ...] = ()  # the parts of the model or the config that it ran without
    blamed: str = ""  # the knob whose value Megatron refused, if the config gave way to another

    def __str__(self) -> str:
        if self.status == "started":
            without = f" It ran without {' and '.join(self.left_out)}." if self.left_out else ""
            return f"The winner was started without a GPU, and took a step through {self.where}.{without}"
        if self.status == "not started":
            failed = f"It failed in {self.where}, but that may be a fault here and not its own. "
            return f"The winner was not started on Megatron. {failed if self.where else ''}{self.reason}"
        if self.blamed:
            return (
                f"`{self.config}` would have won, but did not start through {self.where}, so its value of "
                f"{self.blamed} was ruled out. {self.reason}"
            )
        return f"DO NOT queue this config as it is: it did not start through {self.where}. {self.reason}"
