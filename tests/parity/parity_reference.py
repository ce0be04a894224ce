"""Runs transformers in FP32, and again at qwick's precision to learn how large an error that brings."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from parity_modes import Sequence
from parity_weights import FP8, FP8_BLOCK, FP8_MAX, Config, empty_model, read_tensors
from torch.overrides import TorchFunctionMode
from transformers.utils import logging

ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Outputs:
    logits: torch.Tensor  # [compared rows, vocabulary]
    scores: torch.Tensor  # [tokens, layers, experts]; a dense model has no such layers
    experts: torch.Tensor  # [tokens, layers, chosen]


class _Fp8Activations(TorchFunctionMode):
    """Rounds what meets the given weights to E4M3, each token's groups of 128 with a scale of their own."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[1].untyped_storage().data_ptr() in self._storages:
            groups = args[0].float().unflatten(-1, (-1, FP8_BLOCK))
            scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_MAX
            rounded = (groups / scales).to(FP8).float() * scales
            args = (rounded.flatten(-2).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


class Reference:
    """The layers of a checkpoint that `config` has, with dequantised weights."""

    def __init__(self, folder: Path, config: Config, device: str) -> None:
        # It advises faster kernels, where we want its plain ones.
        logging.get_logger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.model = empty_model(config, device)
        self._device = device
        self._parameters: dict[str, torch.Tensor] = dict(self.model.named_parameters())
        self._fp8_names: set[str] = set()
        # transformers reads FP8 only through GPU kernels and cannot stop at a layer, so we fill its model.
        for parameter in self._parameters.values():
            parameter.fill_(torch.nan)
        for stored_name, values, is_fp8 in read_tensors(folder, device, self._is_wanted):
            name, place = self._place_of(stored_name)
            self._parameters[name][place].copy_(values)
            if is_fp8:
                self._fp8_names.add(name)
        for name, parameter in self._parameters.items():
            if parameter.sum().isnan():
                raise ValueError(f"{folder} lacks {name}, or has a NaN in it")

    @property
    def has_fp8(self) -> bool:
        return bool(self._fp8_names)

    def _is_wanted(self, stored_name: str) -> bool:
        return self._place_of(stored_name)[0] in self._parameters

    def _place_of(self, stored_name: str) -> tuple[str, tuple[int | slice, ...]]:
        name = stored_name.replace("model.language_model.", "model.")
        match = ONE_EXPERT.fullmatch(name)
        if not match:
            return name, ()
        prefix, expert, part = match[1], int(match[2]), match[3]
        if part == "down":
            return f"{prefix}.down_proj", (expert,)
        width = self.model.config.moe_intermediate_size
        return f"{prefix}.gate_up_proj", (expert, slice(width) if part == "gate" else slice(width, None))

    def narrow_to_bf16(self) -> None:
        """As loading in BF16 would: RoPE's frequencies stay in FP32."""
        for parameter in self._parameters.values():
            parameter.data = parameter.data.bfloat16()

    @torch.no_grad()
    def run(
        self,
        tokens: torch.Tensor,
        sequences: list[Sequence],
        experts: torch.Tensor | None = None,
        rounds_to_fp8: bool = False,
    ) -> Outputs:
        """Runs each sequence whole, with the given choice of experts or with its own."""
        routers = [layer.mlp.gate for layer in self.model.model.layers if hasattr(layer.mlp, "experts")]
        widths = (routers[0].num_experts, routers[0].top_k) if routers else (0, 0)
        scores = torch.zeros(len(tokens), len(routers), widths[0])
        chosen = torch.zeros(len(tokens), len(routers), widths[1], dtype=torch.long)

        def route(rows: slice, layer: int, _module: Any, _inputs: Any, outputs: Any) -> Any:
            router_logits, weights, indices = outputs
            if experts is not None:
                indices = experts[rows, layer].to(self._device)
                weights = router_logits.float().gather(1, indices).softmax(1).to(weights.dtype)
            scores[rows, layer] = router_logits.float().cpu()
            chosen[rows, layer] = indices.cpu()
            return router_logits, weights, indices

        hidden = []
        for sequence in sequences:
            rows = slice(sequence.rows.start, sequence.rows.stop)
            with contextlib.ExitStack() as stack:
                for layer, router in enumerate(routers):
                    stack.enter_context(router.register_forward_hook(partial(route, rows, layer)))
                if rounds_to_fp8:
                    stack.enter_context(_Fp8Activations([self._parameters[name] for name in self._fp8_names]))
                outputs = self.model.model(tokens[None, rows].to(self._device), use_cache=False)
            hidden.append(outputs.last_hidden_state[0, -sequence.num_compared :])
        # qwick's logits are FP32, so rounding them here would only widen the tolerance.
        logits = F.linear(torch.cat(hidden).float(), self.model.lm_head.weight.float())
        return Outputs(logits.cpu(), scores, chosen)
