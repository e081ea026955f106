"""The same model with a layer that the predictor does not know, and that needs most of the memory."""

from importlib import import_module

import pretrain_tiny
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec


class WideMixer(torch.nn.Module):
    def __init__(self, config, *_, **__):
        super().__init__()
        width, kind = config.hidden_size, {"dtype": config.params_dtype}
        self.up = torch.nn.Linear(width, 32 * width, **kind)
        self.down = torch.nn.Linear(32 * width, width, **kind)

    def forward(self, hidden, *_, **__):
        wide = self.up(hidden)
        return self.down(wide.sin() * wide.tanh()), None


def use_own_layer(model_config):
    spec = get_gpt_layer_local_spec()
    spec.submodules.mlp = WideMixer
    spec.submodules.sharded_state_dict_keys_map = {}
    model_config.transformer_layer_spec = spec


if __name__ == "__main__":
    # A trace has Adam update all tensors at once, as on a GPU. CPU ranks must too, to reach the same peak.
    import_module("torch.optim.optimizer")._get_foreach_kernels_supported_devices = lambda: ["cpu", "meta"]
    pretrain_tiny.main(adapt=use_own_layer)
