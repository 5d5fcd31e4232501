"""Many masks of one sample through a built-in predictor, computing nothing twice."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from counterprobe.arrays import Bools, Integers
from counterprobe.evidence.coalitions import all_coalitions
from counterprobe.evidence.predictors.networks import Network


class SharedPasses:
    """The fast twin of `Network.forward`.

    A bin has only 2^M patterns of visibility, so the GRU's input gates are tabulated once. And in
    each direction, a mask shares the first mask's states up to the first bin where they differ.
    """

    def __init__(self, network: Network, features: Mapping[str, Tensor]) -> None:
        self._network = network
        projected = [part[:, None] for part in network.project(features)]
        patterns = torch.from_numpy(all_coalitions(len(projected))).to(projected[0].device)
        fused, _ = network.fuse(projected, patterns.expand(len(projected[0]), -1, -1))
        ahead, self._ahead = _tabulate(network.gru, "", fused)
        back, self._back = _tabulate(network.gru, "_reverse", fused.flip(0))
        # Both directions advance in one loop, so the reverse patterns are numbered after these.
        self._patterns = len(patterns)
        self._gates = torch.cat([ahead, back], dim=1).unbind()

    def __call__(self, masks: Mapping[str, Bools]) -> dict[str, Tensor]:
        names = self._network.modalities
        patterns = np.sum([masks[name].astype(int) << bit for bit, name in enumerate(names)], 0)
        both = np.stack([patterns, patterns[:, ::-1] + self._patterns], axis=1)
        bins = patterns.shape[1]
        differs = both != both[0]
        departure = np.where(differs.any(axis=2), differs.argmax(axis=2), bins - 1)
        departure[0] = -1
        # In order of departure, the masks that need a step of their own are always the first few.
        order = departure.argsort(axis=0, kind="stable")
        running = (departure[..., None] <= np.arange(bins)).sum(axis=0).max(axis=0)
        pooled = self._run(both[order, [0, 1]], running.tolist())
        mean, peak = pooled[:, order.argsort(axis=0), [0, 1]].flatten(2)
        return self._network.read_out(2 * mean / bins - 1, 2 * peak - 1)

    def _run(self, patterns: Integers, running: list[int]) -> Tensor:
        """From masks × directions × bins to the sum and the peak of the states over the bins."""
        count, size = len(patterns), len(self._ahead)
        steps = torch.from_numpy(patterns.reshape(2 * count, -1).T.copy()).to(self._ahead.device)
        kept = self._ahead.new_zeros(3, count, 2, size)
        kept[0] = 0.5
        scratch, before = self._ahead.new_empty(2 * count, 4 * size), 0
        for step, table, now in zip(steps, self._gates, running, strict=True):
            if now != before:
                kept[:, max(before, 1) : now] = kept[:, :1]
                before, (state, total, peak) = now, kept[:, :now].unbind()
                gates = scratch[: 2 * now]
                rows = gates.view(now, 2, -1)
                reset, update, recurrent, candidate = rows.chunk(4, dim=2)
                both_gates = rows[..., : 2 * size]
                sums, states = rows[..., : 3 * size].unbind(1), state.unbind(1)
            torch.index_select(table, 0, step[: 2 * now], out=gates)
            sums[0].addmm_(states[0], self._ahead)
            sums[1].addmm_(states[1], self._back)
            both_gates.sigmoid_()
            candidate.addcmul_(reset, recurrent).sigmoid_()
            total += torch.lerp(candidate, state, update, out=state)
            torch.maximum(peak, state, out=peak)
        return kept[1:]


def _tabulate(gru: torch.nn.GRU, suffix: str, fused: Tensor) -> tuple[Tensor, Tensor]:
    """One direction's terms that do not depend on the state, and its recurrent weights.

    They are those of the same GRU with its state h kept as (h + 1) / 2. That turns tanh(x) into
    sigmoid(2x), which is three times as quick. The terms are those of the reset gate, the update
    gate, the candidate's recurrent part, and its input part.
    """
    into, across, into_bias, across_bias = (
        getattr(gru, f"{name}_l0{suffix}")
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    reset, update, candidate = torch.nn.functional.linear(fused, into, into_bias).chunk(3, dim=-1)
    doubled = across.new_tensor([1, 1, 2]).repeat_interleave(gru.hidden_size)
    offset = doubled * (across_bias - across.sum(dim=1))
    recurrent = torch.cat([reset, update, torch.zeros_like(candidate)], dim=-1) + offset
    weights = 2 * doubled * across.T
    return torch.cat([recurrent, 2 * candidate], dim=-1), weights.contiguous()
