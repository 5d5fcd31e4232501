"""The plain engine: one ordinary forward pass of the whole model for each variant."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from counterprobe.errors import RunError
from counterprobe.grounding.method.edits import Ablate, Knockout
from counterprobe.grounding.method.runner import Reading
from counterprobe.grounding.model.engine.kernels import (
    attend,
    attending_with,
    attention_row,
    float32_head,
    gated,
    running,
)
from counterprobe.grounding.model.engine.passes import (
    Arguments,
    NoAttention,
    Pass,
    TokenEdit,
    TokenIds,
    ablated,
    compare,
    contrasted,
    end_tokens,
    feature_arguments,
    head_effects,
    narrowed,
    prompt_length,
    require_attention,
    scored,
    to_array,
    token_features,
)
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.models.overriding import overriding


class UnfaithfulEdit(RunError):
    """The way in which an edit is made disturbs the model by itself."""


class PlainEngine:
    def __init__(self, model: VisionLanguageModel) -> None:
        self._model = model

    def read(self, passes: Sequence[Pass]) -> list[Reading]:
        model = self._model
        require_attention(model, passes)
        with running(model, differentiated=any(p.attribute for p in passes)), float32_head(model):
            readings = [self._read(one) for one in passes]
            self._verify(passes, readings)
        return [narrowed(*pair) for pair in zip(passes, readings, strict=True)]

    def _verify(self, passes: Sequence[Pass], readings: Sequence[Reading]) -> None:
        """Stop unless an empty edit of each kind that is new to this model is the clean pass."""
        model = self._model
        empty: dict[str, tuple[Pass, TokenEdit]] = {}
        for one in passes:
            for own in (one, *one.donors.values(), *(one.contrast or ())[1:]):
                if own.attention or own.attribute:
                    empty["Knockout"] = own, Knockout((), None, model.attention_layers)
                for edit in own.edits:
                    nothing: Any = {"source" if isinstance(edit, Knockout) else "tokens": ()}
                    empty[type(edit).__name__] = own, replace(edit, **nothing)
        if not (kinds := sorted(empty.keys() - model.verified)):
            return
        # One pass tries them all. A patch of nothing never asks for its donor.
        first, edits = empty[kinds[0]][0], tuple(empty[kind][1] for kind in kinds)
        clean = Pass(first.prompt, lead_in=first.lead_in, states=True)
        known = (
            replace(reading, log_p=np.zeros(0))
            for one, reading in zip(passes, readings, strict=True)
            if (one.prompt, one.lead_in, one.states) == (clean.prompt, clean.lead_in, True)
            and not (one.edits or one.attention or one.attribute)
        )
        if not (expected := next(known, None) or self._read(clean)).is_finite:
            return
        found = self._read(replace(clean, edits=edits))
        if fault := compare([found], [expected], model.precision).fault:
            raise UnfaithfulEdit(
                f"An empty {' or '.join(kinds)} changes this model's pass ({fault}), so no result "
                "of such an edit would be right. Use only the image and pixels probes, and report "
                "it to us with the model's config.json."
            )
        model.verified.update(kinds)

    def _read(self, one: Pass) -> Reading:
        model, logits, gates = self._model, {}, None
        if one.attribute:
            gates = torch.zeros(len(model.decoder.layers), model.heads, requires_grad=True)
        states = attention = None
        with torch.set_grad_enabled(gates is not None):
            for tail in one.tails if one.candidates or one.states or one.attention else ():
                output, attention = self._forward(one, tail, gates=gates)
                logits[tail] = output.logits[0].float().cpu()
                if one.states:
                    states = torch.stack([s[0, one.last].cpu() for s in output.hidden_states[1:]])
            rows = [logits[one.tail_for(tokens)][: len(tokens)] for tokens in one.candidates]
            effects = None if gates is None else head_effects(one, rows, gates)
        others = self._read(replace(one.opponent, generate=0)).answer_logits if one.contrast else ()
        reading = scored(one, rows, [torch.from_numpy(other) for other in others])
        reading.head_effects = effects
        if states is not None:
            reading.states, reading.logits = to_array(states), to_array(logits[one.tails[0]][0])
        if one.attention and attention:
            reading.attention = np.stack([to_array(row) for row in attention.rows])
        if one.generate:
            reading.generated = self._generate(one)
        return reading

    def _forward(
        self, one: Pass, tail: TokenIds, *, as_donor: bool = False, gates: Any = None, keep: int = 0
    ) -> tuple[Any, Any]:
        """The logits are those from `one.last` on, or else the last ones that it is to `keep`."""
        model = self._model
        with torch.no_grad():
            donors = {v: self._forward(p, tail, as_donor=True)[1] for v, p in one.donors.items()}
        attention = _EditedAttention(one, donors, as_donor, gates)
        with ExitStack() as stack:
            if any(isinstance(edit, Ablate) for edit in one.edits):
                hook = partial(self._ablate, one)
                stack.enter_context(model.decoder.register_forward_pre_hook(hook, with_kwargs=True))
            edited = [edit for edit in one.edits if not isinstance(edit, Ablate)]
            if routed := bool(edited or one.attention or one.attribute or as_donor):
                stack.enter_context(attending_with(model.decoder, attention, own_masks=False))
                for number, layer in enumerate(model.decoder.layers, 1):
                    entering = partial(attention.enter, number)
                    stack.enter_context(layer.register_forward_pre_hook(entering))
            output = model.network(
                **_continued(one.prompt.inputs, tail, model.family.answer_token_type),
                # Otherwise Gemma 4 drops the earlier queries in its top layers.
                output_hidden_states=one.states or routed,
                use_cache=False,
                logits_to_keep=keep or prompt_length(one.prompt) + len(tail) - one.last,
            )
        needed = {
            n for edit in edited for n in edit.layers or range(1, len(model.decoder.layers) + 1)
        }
        needed.update(model.attention_layers if one.attention or one.attribute else ())
        if lacking := needed - attention.attended:
            raise NoAttention(min(lacking))
        return output, attention

    def _ablate(self, one: Pass, _: Any, args: Any, arguments: Arguments) -> tuple[Any, Arguments]:
        model = self._model
        features = ablated(model, one.prompt, one.edits, token_features(model, arguments))
        edited = arguments | {"input_ids": None} | feature_arguments(model, features)
        if (per_layer := arguments.get("per_layer_inputs")) is not None:
            # Gemma 3n and its successors tell each layer again which token this is.
            tokens = [t for edit in one.edits if isinstance(edit, Ablate) for t in edit.tokens]
            edited["per_layer_inputs"] = own = per_layer.clone()
            own[:, _within(tokens, features.shape[1])] = 0
        return args, edited

    def _generate(self, one: Pass) -> TokenIds:
        network, ends = self._model.network, end_tokens(self._model)
        if not (one.edits or one.contrast or one.lead_in):
            greedy = GenerationConfig(
                max_new_tokens=one.generate, eos_token_id=ends, pad_token_id=ends[0], use_cache=True
            )
            # The checkpoint's own settings may sample, or penalise repetition.
            with overriding(network, "generation_config", greedy):
                whole = network.generate(**one.prompt.inputs, generation_config=greedy)
            return tuple(t for t in whole[0, prompt_length(one.prompt) :].tolist() if t not in ends)
        written: TokenIds = ()
        while len(written) < one.generate:
            logits, *other = (
                self._forward(own, one.lead_in + written, keep=1)[0].logits[0, 0].float()
                for own in ([one, one.opponent] if one.contrast else [one])
            )
            logits = contrasted(logits, other[0], one.contrast[0]) if one.contrast else logits
            if (token := int(logits.argmax())) in ends:
                break
            written += (token,)
        return written


class _EditedAttention:
    """The decoder's own attention, with a pass's knockouts and patches."""

    def __init__(
        self, one: Pass, donors: dict[Any, "_EditedAttention"], keeps: bool, gates: Any
    ) -> None:
        self._pass, self._donors, self._keeps, self._gates = one, donors, keeps, gates
        self._layer = 0
        self.attended: set[int] = set()
        self.kept: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.rows: list[torch.Tensor] = []

    def enter(self, layer: int, *_: Any) -> None:
        self._layer = layer

    def __call__(self, _: Any, *tensors: Any, **options: Any) -> Any:
        query, key, value, mask = tensors
        one, length = self._pass, key.shape[2]
        self.attended.add(self._layer)
        causal = torch.ones(length, length, dtype=torch.bool, device=key.device).tril()
        visible = causal if mask is None else mask[0, 0]
        for edit in one.edits:
            if isinstance(edit, Ablate) or self._layer not in (edit.layers or [self._layer]):
                continue
            if isinstance(edit, Knockout):
                visible = _without(edit, visible, query.shape[1])
            elif (tokens := _within(edit.tokens, length)) and (
                self._layer in self._donors[edit.donor].kept
            ):
                keys, values = self._donors[edit.donor].kept[self._layer]
                key, value = key.clone(), value.clone()
                key[:, :, tokens], value[:, :, tokens] = keys[:, :, tokens], values[:, :, tokens]
        if self._keeps:
            self.kept[self._layer] = key, value
        if one.attention:
            row = attention_row(query, key, visible, one.last, options)
            self.rows.append(row[:, one.prompt.image_tokens])
        output = attend(query, key, value, visible, options)
        if one.attribute:
            blocked = _without(replace(one.attribute, heads=None), visible, query.shape[1])
            without = attend(query.detach(), key.detach(), value.detach(), blocked, options)
            output = gated(output, without, self._gates[self._layer - 1])
        return output.contiguous(), None


def _without(knockout: Knockout, visible: torch.Tensor, heads: int) -> torch.Tensor:
    length = visible.shape[-1]
    readers = range(length) if knockout.destination is None else knockout.destination
    rows = torch.tensor(_within(readers, length), dtype=torch.long)[:, None]
    visible = (visible if knockout.heads is None else visible.expand(heads, -1, -1)).clone()
    for own in [visible] if knockout.heads is None else (visible[h] for h in knockout.heads):
        own[..., rows, _within(knockout.source, length)] = False
    return visible


def _within(tokens: Sequence[int], length: int) -> list[int]:
    """An edit may name tokens of a longer candidate than the one in this pass."""
    return [token for token in tokens if token < length]


def _continued(inputs: Arguments, tail: TokenIds, token_type: int) -> Arguments:
    """The model's inputs with more text tokens."""
    added = {name: [token_type] * len(tail) for name in inputs if name.endswith("type_ids")}
    added |= {"attention_mask": [1] * len(tail), "input_ids": list(tail)}
    return {
        name: torch.cat([value, value.new_tensor([added[name]])], dim=1) if name in added else value
        for name, value in inputs.items()
    }
