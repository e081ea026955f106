"""One rank of `bridge_lora.py`: a trial of the built-in trainer, on whose model Bridge puts its adapters."""

import json
import sys
from pathlib import Path

from autotune.trials import runtime
from autotune.trials.builtin.__main__ import main
from autotune.trials.plan import RankPlan

LORA_FILE, COUNT_FILE = "lora.json", "trainable"


def adapt_models(folders):
    """Makes the trial in each folder, in turn, train what Bridge's LoRA leaves trainable."""
    runtime.start(RankPlan.read(folders[0]))  # Megatron may be imported only after this.
    from megatron.bridge.peft import utils
    from megatron.bridge.peft.lora import LoRA

    from autotune.trials.builtin import trainer

    utils._broadcast_shared_expert_weights = lambda *arguments: None  # It refuses tensors without values.
    build, waiting = trainer.build_chunks, iter(list(folders))

    def build_adapted(*arguments, **keywords):
        folder = next(waiting)
        lora = json.loads((folder / LORA_FILE).read_text())
        chunks = build(*arguments, **keywords)
        peft = LoRA(
            dim=lora["rank"],
            target_modules=lora["targets"],
            share_expert_adapters=lora["share_expert_adapters"],
        )
        with next(chunks[0].parameters()).device:
            peft([chunk.module for chunk in chunks], training=True)
        trainable = [p for chunk in chunks for p in chunk.parameters() if p.requires_grad]
        (folder / COUNT_FILE).write_text(str(sum(p.numel() for p in trainable)))
        return chunks

    trainer.build_chunks = build_adapted


if __name__ == "__main__":
    folders = [Path(name) for name in sys.argv[1:]]
    adapt_models(folders)
    runtime.leave(main(folders))
