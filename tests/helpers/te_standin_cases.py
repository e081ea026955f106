"""Transformer Engine's layers on the stand-in kernels, beside plain PyTorch. Prints JSON.

python te_standin_cases.py cpu|meta

It needs a process of its own, since the stand-ins change PyTorch.
"""

import gc
import json
import sys

import torch
from torch.nn import functional

from autotune.trials.standins import cuda, te

META = sys.argv[1] == "meta"
DEVICE = cuda.join_on_meta(0, 1, fused_attention=True) if META else cuda.run_on_cpu()
te.install(DEVICE)

import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common import recipe  # noqa: E402
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb  # noqa: E402

BF16 = {"params_dtype": torch.bfloat16, "device": DEVICE}


def random(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16).requires_grad_()


def error(ours, theirs, inputs):
    """The largest relative error, of the output and of each input's gradient."""
    grad = torch.randn(ours.shape).to(DEVICE)
    got = [ours.detach(), *torch.autograd.grad(ours, inputs, grad.to(ours.dtype))]
    wanted = [theirs.detach(), *torch.autograd.grad(theirs, inputs, grad.to(theirs.dtype))]
    assert [x.shape for x in got] == [x.shape for x in wanted]
    return max(
        float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(got, wanted, strict=True)
    )


def norm_and_linear(normalization):
    layer, x = te.LayerNormLinear(32, 48, normalization=normalization, **BF16), random(16, 2, 32)
    for parameter in layer.parameters():
        parameter.data.normal_()
    gain = layer.layer_norm_weight.float()
    if normalization == "LayerNorm":
        normed = functional.layer_norm(x.float(), (32,), gain, layer.layer_norm_bias.float())
    else:
        normed = functional.rms_norm(x.float(), (32,), gain, 1e-5)
    plain = functional.linear(normed, layer.weight.float(), layer.bias.float())
    return error(layer(x), plain, [x, *layer.parameters()])


def attention(mask_type, groups=4, window=None):
    q, k, v = random(16, 2, 4, 8), random(16, 2, groups, 8), random(16, 2, groups, 8)
    layer = te.DotProductAttention(4, 8, num_gqa_groups=groups, attn_mask_type=mask_type, window_size=window)
    places = torch.arange(16, device=DEVICE)
    behind = places[:, None] - places
    padding = (places >= torch.tensor([16, 11]).to(DEVICE)[:, None])[:, None, None]
    padded = mask_type == "padding"
    visible = ~padding if padded else (behind >= 0) & (behind <= (window[0] if window else 16))
    heads_first = [x.float().permute(1, 2, 0, 3).repeat_interleave(4 // x.size(2), 1) for x in (q, k, v)]
    scores = (heads_first[0] @ heads_first[1].mT / 8**0.5).masked_fill(~visible, -torch.inf)
    plain = (scores.softmax(-1) @ heads_first[2]).permute(2, 0, 1, 3).flatten(2)
    return error(layer(q, k, v, attention_mask=padding if padded else None), plain, [q, k, v])


def softmax():
    scores, mask = random(2, 4, 16, 16), (torch.rand(2, 1, 16, 16) < 0.3).to(DEVICE)
    fused = torch.ops.te_softmax.scaled_masked_softmax_fwd(scores, mask, 0.5)
    return error(fused, (scores.float() / 2).masked_fill(mask, -torch.inf).softmax(-1), [scores])


def attention_dropout():
    """The output is linear in the values, so their gradient shows whether backward drops the same weights."""
    q, k, v = random(16, 2, 4, 8), random(16, 2, 4, 8), random(16, 2, 4, 8)
    out = te.DotProductAttention(4, 8, attention_dropout=0.5)(q, k, v)
    (grad,) = torch.autograd.grad(out, v, out.detach())
    return abs(float((grad.float() * v.detach()).sum() / out.detach().float().square().sum()) - 1)


def rope(**options):
    x, angles = random(8, 2, 4, 16), torch.rand(16, 1, 1, 4).to(DEVICE)
    angles = angles.repeat_interleave(2, -1) if options.get("interleaved") else angles.repeat(1, 1, 1, 2)
    fused, plain = (apply_rotary_pos_emb(x, angles, fused=fused, **options) for fused in (True, False))
    return error(fused, plain, [x])


def linear(scaling=None):
    layer, x = te.Linear(32, 48, **BF16), random(64, 32)
    for _ in range(2):  # delayed scaling learns from the first pass
        with te.autocast(enabled=scaling is not None, recipe=scaling):
            out = layer(x)
        plain = functional.linear(x.float(), layer.weight.float(), layer.bias.float())
        worst = error(out, plain, [x, *layer.parameters()])
    return worst


def experts(scaling=None):
    rows = [32, 0, 16]
    layer, x = te.GroupedLinear(3, 32, 48, **BF16), random(48, 32)
    with te.autocast(enabled=scaling is not None, recipe=scaling):
        out = layer(x, rows)
    weights, biases = ([getattr(layer, f"{name}{n}") for n in range(3)] for name in ("weight", "bias"))
    plain = torch.cat(list(map(functional.linear, x.split(rows), weights, biases)))
    return error(out, plain, [x, weights[0], weights[2], biases[0]])


def adam(**options):
    ours = torch.nn.Parameter(random(64).detach().to(torch.bfloat16 if options else torch.float32))
    start = ours.detach().float().clone()
    theirs = torch.nn.Parameter(start.clone())
    fused = te.optimizers.FusedAdam([ours], lr=0.3, weight_decay=0.1, **options)
    plain = torch.optim.AdamW([theirs], lr=0.3, weight_decay=0.1)
    for _ in range(3):
        ours.grad = random(64).detach().to(ours.dtype)
        theirs.grad = ours.grad.float()
        fused.step()
        plain.step()
    return float((ours.detach() - theirs.detach()).norm() / (theirs.detach() - start).norm())


def offload(layers_offloaded):
    torch.manual_seed(0)
    layers = [te.Linear(64, 64, **BF16) for _ in range(8)]
    context, commit = te.get_cpu_offload_context(True, layers_offloaded, len(layers))
    x = random(4096, 64)
    for layer in layers:
        with context:
            x = layer(x)
        x = commit(x)
    storages = [found.untyped_storage() for found in gc.get_objects() if type(found) is torch.Tensor]
    host = sum(storage.nbytes() for storage in storages if hasattr(storage, "is_host_buffer"))
    x.sum().backward()
    return {"host bytes": host, "grad": float(layers[0].weight.grad.float().norm())}


def refusal():
    try:
        te.LayerNormMLP(32, 64, activation="relu", **BF16)(random(16, 32))
    except NotImplementedError as refused:
        return str(refused)


torch.manual_seed(0)
errors = {
    "LayerNorm": norm_and_linear("LayerNorm"),
    "RMSNorm": norm_and_linear("RMSNorm"),
    "causal": attention("causal"),
    "padding": attention("padding"),
    "grouped queries": attention("causal", groups=2),
    "sliding window": attention("causal", window=(3, 0)),
    "attention dropout": attention_dropout(),
    "softmax": softmax(),
    "rope": rope(),
    "interleaved rope": rope(interleaved=True),
    "rope on a context-parallel rank": rope(cp_size=2, cp_rank=1),
    "linear": linear(),
    "experts": experts(),
    "Adam": adam(),
    "Adam with master weights": adam(master_weights=True),
    "Adam with remainders": adam(master_weights=True, store_param_remainders=True),
}
fp8_errors = {
    "delayed": linear(recipe.DelayedScaling()),
    "current": linear(recipe.Float8CurrentScaling()),
    "experts": experts(recipe.Float8CurrentScaling()),
}
offloads = [offload(count) for count in (0, 4)]
print(json.dumps({"errors": errors, "fp8": fp8_errors, "offload": offloads, "refusal": refusal()}))
