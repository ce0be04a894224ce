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
from parity_weights import (
    FP8,
    FP8_BLOCK,
    FP8_MAX,
    Config,
    Storage,
    as_fp8_copy,
    empty_model,
    empty_mtp_model,
    read_tensors,
)
from torch.overrides import TorchFunctionMode
from transformers.utils import logging

ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Outputs:
    hidden: torch.Tensor  # [compared rows, hidden size], after the final norm
    logits: torch.Tensor  # [compared rows, vocabulary]
    scores: torch.Tensor  # [tokens, layers, experts]; a dense model has no such layers
    experts: torch.Tensor  # [tokens, layers, chosen]


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    groups = values.unflatten(-1, (-1, FP8_BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_MAX
    return ((groups / scales).to(FP8).float() * scales).flatten(-2)


def _to_int8(values: torch.Tensor) -> torch.Tensor:
    runs = values.unflatten(-1, (-1, 32))
    scales = runs.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127
    return ((runs / scales).round() * scales).flatten(-2)


class _RoundedActivations(TorchFunctionMode):
    """Rounds what meets the given weights, each group of a token's values with a scale of its own."""

    def __init__(self, weights: list[torch.Tensor], rounding: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self._rounding = rounding

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[1].untyped_storage().data_ptr() in self._storages:
            args = (self._rounding(args[0].float()).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


class _FilledModel:
    """A model of transformers, with a checkpoint's dequantised weights."""

    def __init__(self, folder: Path, model: Any, device: str) -> None:
        # It advises faster kernels, where we want its plain ones.
        logging.get_logger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.model = model
        self._device = device
        self._parameters: dict[str, torch.Tensor] = dict(self.model.named_parameters())
        self._names: dict[Storage, set[str]] = {storage: set() for storage in Storage}
        self._rounds_to_int8 = False
        # transformers reads FP8 only through GPU kernels and cannot stop at a layer, so we fill its model.
        for parameter in self._parameters.values():
            parameter.fill_(torch.nan)
        for stored_name, values, storage in read_tensors(folder, device, self._is_wanted):
            name, place = self._place_of(stored_name)
            self._parameters[name][place].copy_(values)
            self._names[storage].add(name)
        for name, parameter in self._parameters.items():
            if parameter.sum().isnan():
                raise ValueError(f"{folder} lacks {name}, or has a NaN in it")

    @property
    def has_fp8(self) -> bool:
        return bool(self._names[Storage.FP8_BLOCKS])

    def _is_wanted(self, stored_name: str) -> bool:
        return self._place_of(stored_name)[0] in self._parameters

    def _name_of(self, stored_name: str) -> str:
        return stored_name.replace("model.language_model.", "model.")

    def _place_of(self, stored_name: str) -> tuple[str, tuple[int | slice, ...]]:
        name = self._name_of(stored_name)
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
        # The CPU multiplies integer weights by int8 activations.
        self._rounds_to_int8 = self._device == "cpu" and bool(self._names[Storage.INTEGERS])
        for parameter in self._parameters.values():
            parameter.data = parameter.data.bfloat16()

    def _rounding(self, storage: Storage, rounding: Callable[..., torch.Tensor]) -> _RoundedActivations:
        return _RoundedActivations([self._parameters[name] for name in self._names[storage]], rounding)

    @torch.no_grad()
    def _forward(
        self, num_rows: int, experts: torch.Tensor | None, rounds_to_fp8: bool, **inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """One sequence's hidden states, router scores and experts: the given ones, or else its own choice."""
        routers = [layer.mlp.gate for layer in self.model.model.layers if hasattr(layer.mlp, "experts")]
        widths = (routers[0].num_experts, routers[0].top_k) if routers else (0, 0)
        scores = torch.zeros(num_rows, len(routers), widths[0])
        chosen = torch.zeros(num_rows, len(routers), widths[1], dtype=torch.long)

        def route(layer: int, _module: Any, _inputs: Any, outputs: Any) -> Any:
            router_logits, weights, indices = outputs
            if experts is not None:
                indices = experts[:num_rows, layer].to(self._device)
                weights = router_logits.float().gather(1, indices).softmax(1).to(weights.dtype)
            scores[:, layer] = router_logits.float().cpu()
            chosen[:, layer] = indices.cpu()
            return router_logits, weights, indices

        with contextlib.ExitStack() as stack:
            for layer, router in enumerate(routers):
                stack.enter_context(router.register_forward_hook(partial(route, layer)))
            if rounds_to_fp8:
                stack.enter_context(self._rounding(Storage.FP8_BLOCKS, _to_fp8))
            if self._rounds_to_int8:
                stack.enter_context(self._rounding(Storage.INTEGERS, _to_int8))
            return self.model.model(**inputs, use_cache=False).last_hidden_state[0], scores, chosen


class Reference(_FilledModel):
    """The layers of a checkpoint that `config` has."""

    def __init__(self, folder: Path, config: Config, device: str, visual: Any = None) -> None:
        model = empty_model(config, device)
        model.visual = visual
        super().__init__(folder, model, device)

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        return {"input_ids": ids}

    def run(
        self,
        tokens: torch.Tensor,
        sequences: list[Sequence],
        experts: torch.Tensor | None = None,
        rounds_to_fp8: bool = False,
    ) -> Outputs:
        """Runs each sequence whole, with the given choice of experts or with its own."""
        parts = []
        for sequence in sequences:
            own_experts = None if experts is None else experts[sequence.start :]
            inputs = self._inputs(tokens[None, sequence.rows].to(self._device))
            hidden, scores, chosen = self._forward(sequence.length, own_experts, rounds_to_fp8, **inputs)
            parts.append((hidden[-sequence.num_compared :], scores, chosen))
        hidden, scores, chosen = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        # qwick's logits are FP32, so rounding them here would only widen the tolerance.
        logits = F.linear(hidden.float(), self.model.lm_head.weight.float())
        return Outputs(hidden, logits.cpu(), scores, chosen)


class MtpReference(_FilledModel):
    """The MTP layer, with the true head or with the FP8 copy that qwick drafts with."""

    def __init__(self, folder: Path, config: Config, device: str, has_true_head: bool) -> None:
        super().__init__(folder, empty_mtp_model(config, device), device)
        head = self.model.lm_head.weight.data
        self._head = head if has_true_head else as_fp8_copy(head)

    def _name_of(self, stored_name: str) -> str:
        if stored_name.startswith("mtp."):
            return "model." + stored_name.removeprefix("mtp.")
        is_shared = stored_name.endswith(("embed_tokens.weight", "lm_head.weight"))
        return super()._name_of(stored_name) if is_shared else ""

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded: torch.Tensor = self.model.model.embed_tokens(tokens)
        return embedded

    def join(self, tokens: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        """The layer's input, from each token and the hidden state before it."""
        parts = self.model.model
        embedded = parts.pre_fc_norm_embedding(self._embed(tokens.to(self._device)))
        joined: torch.Tensor = parts.fc(torch.cat([embedded, parts.pre_fc_norm_hidden(previous)], 1))
        return joined

    def run(
        self,
        tokens: torch.Tensor,
        hidden: torch.Tensor,
        starts: torch.Tensor,
        guesses: torch.Tensor,
        experts: torch.Tensor | None = None,
        rounds_to_fp8: bool = False,
    ) -> Outputs:
        """Chains of drafts on one text, whose hidden states in the main model are given.

        Chain c starts at the token at `starts[c]`, and is then fed `guesses[c]`. Logits are [chain, depth,
        vocabulary]. Experts are those of the text's tokens but the first, then of each chain's first guess,
        and so on.
        """
        num_pairs, num_chains = len(tokens) - 1, len(starts)
        inputs = self.join(tokens[1:], hidden[:-1])
        # Each pair lies at its hidden state's position, one before the place that qwick gives it.
        positions = torch.arange(num_pairs)
        chains = torch.full((num_pairs,), -1)
        last_seen = positions  # of the text's pairs
        ends = starts - 1
        drafted: list[torch.Tensor] = []
        for depth in range(guesses.shape[1] + 1):
            if depth > 0:
                ends = len(inputs) + torch.arange(num_chains)
                inputs = torch.cat([inputs, self.join(guesses[:, depth - 1], drafted[-1])])
                positions = torch.cat([positions, starts - 1 + depth])
                chains = torch.cat([chains, torch.arange(num_chains)])
                last_seen = torch.cat([last_seen, starts - 1])
            in_own_chain = (chains == chains[:, None]) & (positions <= positions[:, None])
            mask = in_own_chain | (torch.arange(len(inputs)) <= last_seen[:, None])
            outputs, scores, chosen = self._forward(
                len(inputs),
                experts,
                rounds_to_fp8,
                inputs_embeds=inputs[None],
                position_ids=positions[None].to(self._device),
                attention_mask={
                    "full_attention": mask[None, None].to(self._device),
                    "linear_attention": None,
                },
            )
            drafted.append(outputs[ends])
        states = torch.stack(drafted, 1)
        return Outputs(states, F.linear(states.float(), self._head).cpu(), scores, chosen)
