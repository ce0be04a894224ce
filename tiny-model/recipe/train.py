"""Trains the tiny model on one GPU and writes it in the published layout of Qwen3.5-35B-A3B.

usage: train.py CONFIG_FOLDER OUT_FOLDER --seconds N [--resume FOLDER]

The parameters are those of the transformers model; the forward pass here packs many conversations into a row.
"""

import argparse
import json
import math
import pathlib
import time
from collections import defaultdict

import tasks
import torch
import torch.nn.functional as F
from batches import Batches, draw_patches
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AutoConfig
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

CHUNK = 64
fused = torch.compile if torch.cuda.is_available() else lambda f: f


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, 1 + weight, 1e-6)


@fused
def delta_inputs(m: nn.Module, gain: Tensor, x: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    x = norm(x, gain)
    u, taps = m.in_proj_qkv(x), m.conv1d.weight[:, 0]
    c = F.silu(sum(u.roll(i, 0) * (offsets >= i)[:, None] * taps[:, 3 - i] for i in range(4)))
    q, k, v = c.view(len(x), -1, 128).split([m.num_k_heads, m.num_k_heads, m.num_v_heads], 1)
    q, k = (qwen.l2norm(t).repeat_interleave(m.num_v_heads // m.num_k_heads, 1) for t in (q, k))
    g = -m.A_log.exp() * F.softplus(m.in_proj_a(x).float() + m.dt_bias)
    g = torch.where(offsets[:, None] == 0, -40.0, g)  # a new conversation forgets the state
    q, k, v, g, beta = (
        t.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()
        for t in (q * 128**-0.5, k, v, g, m.in_proj_b(x).float().sigmoid())
    )
    total = g.cumsum(-1)[..., None]
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).tril()
    decay = (total - total.mT).masked_fill(~causal, -math.inf).exp()
    beta, half = beta[..., None], torch.get_autocast_dtype("cuda") if x.is_cuda else x.dtype
    return (
        (k @ k.mT) * decay * beta,
        ((q @ k.mT) * decay).to(half),
        (v * beta).to(half),
        (k * beta * total.exp()).to(half),
        (q * total.exp()).to(half),
        (k * (total[..., -1:, :] - total).exp()).to(half),
        total[..., -1:, :].exp(),
        m.in_proj_z(x),
    )


@fused
def delta_output(m: nn.Module, o: Tensor, z: Tensor) -> Tensor:
    o = F.rms_norm(o.transpose(1, 2).flatten(0, 1).float(), (128,), m.norm.weight, 1e-6)
    return m.out_proj(o.flatten(1) * F.silu(z.float()))


def gated_delta(layer: nn.Module, x: Tensor, batch: dict) -> Tensor:
    system, scores, v, k_read, q, k_write, keep, z = delta_inputs(
        layer.linear_attn, layer.input_layernorm.weight, x, batch["offsets"]
    )
    inverse = torch.linalg.solve_triangular(
        system, torch.eye(CHUNK, device=x.device), upper=False, unitriangular=True
    )
    u, w = inverse @ v, inverse @ k_read
    steps = [
        t.unflatten(0, (-1, batch["width"] // CHUNK)).transpose(0, 1).flatten(1, 2).unbind(0)
        for t in (keep * torch.eye(128, device=x.device) - k_write.mT @ w, (k_write.mT @ u).float())
    ]
    states = [torch.zeros_like(steps[1][0])]
    with torch.autocast(x.device.type, enabled=False):
        for carry, write in zip(steps[0][:-1], steps[1], strict=False):
            states.append(torch.baddbmm(write, carry, states[-1]))
    state = torch.stack(states).unflatten(1, (-1, q.shape[1])).transpose(0, 1).flatten(0, 1).to(q.dtype)
    return delta_output(layer.linear_attn, q @ state + scores @ (u - w @ state), z)


@fused
def attention_inputs(m: nn.Module, gain: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    x = norm(x, gain)
    q, gate = m.q_proj(x).view(len(x), -1, 512).chunk(2, -1)
    v = m.v_proj(x).view(len(x), -1, 256)
    q, k = qwen.apply_rotary_pos_emb(
        norm(q, m.q_norm.weight), norm(m.k_proj(x).view_as(v), m.k_norm.weight), cos, sin
    )
    return q.to(v.dtype), k.to(v.dtype).expand_as(q).contiguous(), v.expand_as(q).contiguous(), gate.sigmoid()


def attention(layer: nn.Module, x: Tensor, batch: dict) -> Tensor:
    q, k, v, gate = attention_inputs(layer.self_attn, layer.input_layernorm.weight, x, *batch["rope"])
    if x.is_cuda:
        o = varlen_attn(
            q, k, v, batch["bounds"], batch["bounds"], batch["longest"], batch["longest"], window_size=(-1, 0)
        )
    else:
        docs = zip(
            *(t.transpose(0, 1).split(batch["bounds"].diff().tolist(), 1) for t in (q, k, v)), strict=True
        )
        attended = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in docs]
        o = torch.cat(attended, 1).transpose(0, 1)
    return layer.self_attn.o_proj((o * gate).flatten(1))


@fused
def experts(m: nn.Module, gain: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output, with every expert evaluated and most weighted by zero, and the balancing loss."""
    h = norm(x, gain)
    p = F.linear(h, m.gate.weight).float().softmax(-1)
    chosen = (p[:, None] > p[:, :, None]).sum(-1) < m.gate.top_k
    weights = p * chosen / (p * chosen).sum(-1, keepdim=True)
    gate, up = F.linear(h, m.experts.gate_up_proj.flatten(0, 1)).view(len(x), p.shape[1], -1).chunk(2, -1)
    y = F.linear(
        (F.silu(gate) * up * weights[..., None]).flatten(1), m.experts.down_proj.transpose(0, 1).flatten(1)
    )
    return x + y + m.shared_expert_gate(h).sigmoid() * m.shared_expert(h), (
        p.mean(0) * chosen.float().mean(0)
    ).sum() * p.shape[1]


def decoder_layer(layer: nn.Module, x: Tensor, batch: dict) -> tuple[Tensor, Tensor]:
    mixer = attention if layer.block_type == "full_attention" else gated_delta
    return experts(layer.mlp, layer.post_attention_layernorm.weight, x + mixer(layer, x, batch))


class Tiny(nn.Module):
    def __init__(self, folder: pathlib.Path) -> None:
        super().__init__()
        config = AutoConfig.from_pretrained(folder)
        text, whole = config.text_config, qwen.Qwen3_5MoeForConditionalGeneration(config).float()
        self.model, self.lm_head, h = whole.model, whole.lm_head, text.hidden_size
        self.mtp = nn.ModuleDict(
            {
                "fc": nn.Linear(2 * h, h, bias=False),
                "layers": nn.ModuleList([qwen.Qwen3_5MoeDecoderLayer(text, 3)]),
                **{
                    n: qwen.Qwen3_5MoeRMSNorm(h)
                    for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
                },
            }
        )
        self.probe = nn.Linear(
            h, 19
        )  # reads colour, shape and place off the tower; speeds up training and is not saved
        self.grids: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        for name, p in self.named_parameters():
            if name.endswith("A_log"):
                p.data = torch.tensor([0.02, 0.2, 1.0, 4.0])[torch.randperm(4)].log()
            elif name.endswith("dt_bias"):
                p.data.uniform_(-4, -2)
            elif "conv1d" in name:
                p.data.uniform_(-0.5, 0.5)
            elif (
                "norm" in name and "visual" not in name
            ):  # gains far from 1, so that a skipped or doubled norm shows
                p.data = (
                    torch.randn_like(p) * (0.5 if name == "model.language_model.norm.weight" else 0.2)
                ).exp() - float("linear_attn" not in name)
            elif p.ndim > 1:
                p.data.normal_(
                    0,
                    0.5
                    if "embed_tokens" in name
                    else 0.1
                    if "pos_embed" in name
                    else 0.02
                    if p.ndim == 5
                    else 0.04,
                )

    def see(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        tower = self.model.visual
        if grid not in self.grids:
            thw = torch.tensor([[1, grid[0] * 2, grid[1] * 2]], device=patches.device)
            self.grids[grid] = (
                *qwen.get_vision_interpolation_indices_and_weights(
                    thw,
                    num_grid_per_side=48,
                    mode="bilinear",
                    align_corners=True,
                    spatial_merge_size=2,
                    kwargs={},
                ),
                *tower.rotary_pos_emb(patches, qwen.get_vision_position_ids(thw, 2, kwargs={})),
            )
        indices, weights, cos, sin = self.grids[grid]
        x = F.linear(patches, tower.patch_embed.proj.weight.flatten(1), tower.patch_embed.proj.bias)
        x = x + (tower.pos_embed(indices) * weights[:, :, None]).sum(1)
        for block in tower.blocks:
            q, k, v = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, block.attn.num_heads, -1)).unbind(2)
            q, k = qwen.apply_rotary_pos_emb_vision(q, k, cos, sin)
            x = x + block.attn.proj(
                F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
                .transpose(1, 2)
                .flatten(2)
            )
            x = x + block.mlp(block.norm2(x))
        return tower.merger(x).unflatten(0, (len(patches), -1))

    def decode(self, x: Tensor, batch: dict) -> tuple[Tensor, Tensor]:
        text = self.model.language_model
        batch["rope"], balance = [t[0] for t in text.rotary_emb(x, batch["positions"][:, None])], 0
        for layer in text.layers:
            x, load = decoder_layer(layer, x, batch)
            balance = balance + load
        return norm(x, text.norm.weight), balance

    def draft(self, following: Tensor, hidden: Tensor, batch: dict) -> Tensor:
        x = torch.cat(
            [
                norm(following, self.mtp.pre_fc_norm_embedding.weight),
                norm(hidden, self.mtp.pre_fc_norm_hidden.weight),
            ],
            -1,
        )
        return norm(decoder_layer(self.mtp.layers[0], self.mtp.fc(x).float(), batch)[0], self.mtp.norm.weight)

    def losses(self, batch: dict, palette: Tensor) -> dict[str, Tensor]:
        x, seeing = (
            self.model.language_model.embed_tokens(batch["ids"]),
            torch.zeros((), device=palette.device),
        )
        for slots, pairs, grid in zip(
            batch["slots"], batch["pairs"], map(tuple, batch["grids"]), strict=True
        ):
            if len(pairs):
                features = self.see(draw_patches(pairs, grid, palette), grid).float()
                x = x.index_put((slots,), features.flatten(0, 1))
                guesses = self.probe(features.amax(1)).split([6, 4, 9], -1)
                seeing = seeing + sum(F.cross_entropy(g, pairs[:, i].long()) for i, g in enumerate(guesses))
        hidden, balance = self.decode(x, batch)
        first = self.draft(x.roll(-1, 0), hidden, batch)
        fed_back = (torch.rand_like(x[:, :1]) < 0.4) & (batch["offsets"][:, None] > 0)
        second = self.draft(x.roll(-1, 0), torch.where(fed_back, first.roll(1, 0), hidden), batch)
        rows = batch["rows"]

        def loss(states: Tensor, ahead: int) -> Tensor:
            return F.cross_entropy(
                self.lm_head(states.index_select(0, rows - ahead)).float(), batch["ids"][rows]
            )

        return {
            "text": loss(hidden, 1),
            "draft": (loss(first, 2) + loss(second, 2)) / 2,
            "seeing": seeing,
            "balance": balance,
        }


class Muon:
    """Momentum, orthogonalised by Newton-Schulz steps; matrices of one shape are treated as a batch."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self.groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for p in matrices:
            self.groups[p.shape].append(p)
        self.momentum = {
            shape: torch.zeros(len(ps), *shape, device=ps[0].device) for shape, ps in self.groups.items()
        }

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        for shape, ps in self.groups.items():
            grad = torch.stack([p.grad for p in ps])
            x = grad.lerp(self.momentum[shape].lerp_(grad, 0.05), 0.95).bfloat16()
            x = x.mT if shape[-2] > shape[-1] else x
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
            for _ in range(5):
                a = x @ x.mT
                x = 3.4445 * x + (2.0315 * a @ a - 4.775 * a) @ x
            x = x.mT if shape[-2] > shape[-1] else x
            torch._foreach_mul_(ps, 1 - rate * decay)
            torch._foreach_add_(
                ps, x.float().contiguous().unbind(0), alpha=-rate * 0.2 * max(shape[-2:]) ** 0.5
            )


def published_tensors(model: Tiny) -> dict[str, Tensor]:
    """Views of the parameters under their published names: the MTP layer's experts are stored one by one."""
    tensors = {name: p.data for name, p in model.named_parameters() if not name.startswith("probe")}
    prefix = "mtp.layers.0.mlp.experts."
    for e, (gate_up, down) in enumerate(
        zip(tensors.pop(prefix + "gate_up_proj"), tensors.pop(prefix + "down_proj"), strict=True)
    ):
        tensors |= {
            f"{prefix}{e}.{n}_proj.weight": t
            for n, t in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
        }
    return tensors


def save(model: Tiny, out: pathlib.Path) -> None:
    tensors = {
        name: t.to(
            "cpu", torch.float32 if name.endswith(("A_log", "linear_attn.norm.weight")) else torch.bfloat16
        ).contiguous()
        for name, t in sorted(published_tensors(model).items())
    }
    files = {
        name: f"model.safetensors-0000{1 + (i >= len(tensors) * 0.38)}-of-00002.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {name: t for name, t in tensors.items() if files[name] == file}, out / file, {"format": "pt"}
        )
    index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def load(model: Tiny, folder: pathlib.Path) -> None:
    stored = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    for name, t in published_tensors(model).items():
        t.copy_(stored[name])


def moved(value: object, device: str) -> object:
    if isinstance(value, list):
        return [moved(v, device) for v in value]
    return value.to(device, non_blocking=True) if isinstance(value, Tensor) else value


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=pathlib.Path)
    parser.add_argument("out", type=pathlib.Path)
    parser.add_argument("--seconds", type=float, required=True, help="in all, compiling included")
    parser.add_argument("--resume", type=pathlib.Path)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--tokens", type=int, default=49152)
    parser.add_argument("--long-share", type=float, default=0.15)
    parser.add_argument("--workers", type=int, default=14)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    deadline, device = time.time() + args.seconds, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    torch.set_float32_matmul_precision("high")
    tasks.vocabulary()
    batches = iter(
        torch.utils.data.DataLoader(
            Batches(args.config, args.tokens, args.seed, args.long_share), None, num_workers=args.workers
        )
    )
    model = Tiny(args.config).to(device)
    if args.resume:
        load(model, args.resume)
    is_matrix = {
        n: p.ndim in (2, 3) and min(p.shape[-2:]) >= 64 and "embed" not in n and "lm_head" not in n
        for n, p in model.named_parameters()
    }
    muon = Muon([p for n, p in model.named_parameters() if is_matrix[n]])
    adam = torch.optim.AdamW(
        [p for n, p in model.named_parameters() if not is_matrix[n]],
        betas=(0.9, 0.98),
        weight_decay=0.01,
        fused=True,
    )
    palette = torch.tensor(list(tasks.COLOURS.values()), dtype=torch.float32, device=device)
    started, waited = time.time(), 0.0
    means: dict[str, Tensor] = defaultdict(float)
    for step in range(10**9):
        started = time.time() if step <= 2 else started
        progress = (time.time() - started) / (deadline - started)
        if time.time() > deadline:
            break
        before = time.time()
        batch = next(batches)
        waited += time.time() - before
        batch["rows"] = batch["targets"].nonzero()[:, 0]
        batch = {key: moved(value, device) for key, value in batch.items()}
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            losses = model.losses(batch, palette)
        total = losses["text"] + 0.25 * losses["draft"] + 0.05 * losses["seeing"] + 0.002 * losses["balance"]
        model.zero_grad()
        total.backward()
        for p in model.parameters():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            rate = args.rate * min(1, (step + 1) / 60) * min(1, max(0.01, (1 - progress) / 0.6))
            adam.param_groups[0]["lr"] = rate
            adam.step()
            muon.step(rate, 0.05)
        for name, value in losses.items():
            means[name] += value.detach() / 200
        if step % 200 == 199 or step == 0:
            print(
                step,
                f"{deadline - time.time():.0f}s left, waited {waited:.0f}s",
                *(f"{n} {float(v):.4f}" for n, v in means.items()),
                flush=True,
            )
            means.clear()
    save(model, args.out)


if __name__ == "__main__":
    main()
