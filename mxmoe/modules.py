"""The layer as `nn.Module`s: `PackedExperts` holds the weights, and `MoE` adds the router."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mxmoe.experts import Dense, Experts
from mxmoe.layer import activation_rounding, fused_moe
from mxmoe.packing import Packed
from mxmoe.routing import route
from mxmoe.state import MATRICES, SETTINGS, extras, from_state, to_state


class _KeepsBiasesExact(nn.Module):
    """Casts such as `.half()` leave the buffers named `*_bias` in fp32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: bias for name, bias in self.named_buffers(recurse=False) if name.endswith("_bias")}
        super()._apply(fn, recurse)
        for name, bias in before.items():
            if (after := self.get_buffer(name)).dtype != bias.dtype:
                setattr(self, name, bias.to(after.device))
        return self


class PackedExperts(_KeepsBiasesExact):
    """`Experts` in buffers, so that they move with a model. The state dict has the layout of `mxmoe.state`."""

    def __init__(self, experts: Experts, activations: str = "bf16") -> None:
        super().__init__()
        activation_rounding(activations)
        self.activations = activations
        self.hidden, self.width = experts.hidden, experts.width
        self.swiglu, self.shared = experts.swiglu, experts.shared
        for name, tensor in _buffers_of(experts).items():
            self.register_buffer(name, tensor)

    def experts(self, shared: int | None = None) -> Experts:
        """The weights as they are now, with no copy. `shared` overrides how many of them `fused_moe` adds itself."""
        held: dict[str, Any] = self._buffers
        return Experts(
            Packed(held["gate_up"], held["gate_up_scale"]),
            Packed(held["down"], held["down_scale"]),
            self.hidden,
            self.width,
            held["gate_up_bias"],
            held["down_bias"],
            self.swiglu,
            self.shared if shared is None else shared,
            None if held["dense_down"] is None else Dense(held["dense_gate_up"], held["dense_down"]),
            held["shared_gate"],
        )

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_moe(x, self.experts(), weights, ids, activations=self.activations)

    def extra_repr(self) -> str:
        routed = self.experts().routed
        return f"{routed=}, shared={self.shared}, hidden={self.hidden}, width={self.width}, {self.activations}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in to_state(self.experts()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if missing := [prefix + name for name in (*MATRICES, *SETTINGS) if name not in state]:
            missing_keys += missing
            return
        try:
            loaded = from_state(state)
            have, got = ((experts.count, experts.hidden, experts.width) for experts in (self.experts(), loaded))
            if have != got:
                raise ValueError(f"expected (experts, hidden, width) = {have}, got {got}")
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'experts'}: {error}")
            return
        self.swiglu, self.shared = loaded.swiglu, loaded.shared
        state |= {name: tensor for name, tensor in _buffers_of(loaded).items() if tensor is not None}
        buffers = {prefix + name: tensor for name, tensor in state.items() if name not in SETTINGS}
        super()._load_from_state_dict(
            buffers, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _buffers_of(experts: Experts) -> dict[str, Tensor | None]:
    return {**dict(zip(MATRICES, (*experts.gate_up, *experts.down), strict=True)), **extras(experts)}


class MoE(_KeepsBiasesExact):
    """A router and its experts, for inference: [..., H] to [..., H].

    `router` is [E, H] and `router_bias` [E]; logits are computed in their dtype. `correction_bias` and `routing` are
    options of `mxmoe.route`. Scratch memory comes from torch's allocator in each call, so all layers share it.
    """

    correction_bias: Tensor | None

    def __init__(
        self,
        router: Tensor,
        experts: Experts,
        top_k: int,
        *,
        router_bias: Tensor | None = None,
        correction_bias: Tensor | None = None,
        activations: str = "bf16",
        **routing: Any,
    ) -> None:
        super().__init__()
        self.experts = PackedExperts(experts, activations)
        self.router = nn.Linear(experts.hidden, experts.routed, router_bias is not None, device="meta")
        for name, given in (("weight", router), ("bias", router_bias)):
            if given is None:
                continue
            shape = tuple(self.router.get_parameter(name).shape)
            if given.shape != shape or given.device != experts.device:
                raise ValueError(
                    f"the router's {name} must be {shape} on {experts.device}, "
                    f"got {tuple(given.shape)} on {given.device}"
                )
            setattr(self.router, name, nn.Parameter(given.detach().to(router.dtype), requires_grad=False))
        self.register_buffer("correction_bias", None if correction_bias is None else correction_bias.detach().float())
        self.top_k, self.routing = top_k, routing
        self._route(router.new_empty(0, experts.routed), 0)  # bad options fail here, not in the first call

    def _route(self, logits: Tensor, shared: int) -> tuple[Tensor, Tensor]:
        return route(logits, self.top_k, correction_bias=self.correction_bias, shared=shared, **self.routing)

    def forward(self, x: Tensor) -> Tensor:
        held, router = self.experts, self.router.weight
        if x.shape[-1:] != (held.hidden,) or x.device != router.device:
            raise ValueError(f"expected x [..., {held.hidden}] on {router.device}, got {tuple(x.shape)} on {x.device}")
        # The routing kernel writes the shared experts' slots for free, unless a gate weighs them.
        in_route = held.shared if held.shared and held.shared_gate is None else 0
        weights, ids = self._route(self.router(x.to(router.dtype)), in_route)
        return fused_moe(x, held.experts(held.shared - in_route), weights, ids, activations=held.activations)

    def warmup(self, max_tokens: int, dtype: torch.dtype | None = None) -> None:
        """Compile every kernel that calls of up to `max_tokens` tokens of `dtype` need: the router's by default."""
        if max_tokens < 1:
            raise ValueError(f"max_tokens must be positive, got {max_tokens}")
        router = self.router.weight
        # A CPU has one kernel for all batches. Past 128 tokens, each GPU kernel serves a span of a quarter or more.
        tokens = max_tokens if router.is_cuda else 1
        x = router.new_zeros(tokens, self.experts.hidden, dtype=dtype)
        while tokens:
            self(x[:tokens])
            tokens = max(tokens * 4 // 5, min(tokens - 1, 128))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {"top_k": self.top_k, **self.routing}.items())
