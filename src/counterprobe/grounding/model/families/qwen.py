"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: the grid follows the image's shape."""

from typing import Any, ClassVar

import torch

from counterprobe.errors import InputError
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model.families.base import Family, Inputs, State


class Qwen25(Family):
    title = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl", "qwen2_vl")
    own_settings = ("min_pixels", "max_pixels")
    plays_video = True

    def require_honoured(self) -> None:
        super().require_honoured()
        images, settings = self.processor.image_processor, self.settings
        most = settings.max_pixels or images.size["longest_edge"]
        if most < self.token_pixels:
            raise InputError(
                f"--max-pixels counts an image's area, and one token of this model is "
                f"{self.token_pixels:,} pixels. For 512 × 512, give --max-pixels {512 * 512}."
            )
        if (settings.min_pixels or 0) > most:
            raise InputError(
                f"--min-pixels {settings.min_pixels} is above the largest image, of {most:,} "
                "pixels. Raise --max-pixels too."
            )

    @property
    def token_pixels(self) -> int:
        images = self.processor.image_processor
        return (images.patch_size * images.merge_size) ** 2

    def fewer_tokens(self, tokens: int) -> str:
        return f"--max-pixels {tokens * self.token_pixels} would bound it at {tokens:,} tokens."

    def image_options(self) -> dict[str, Any]:
        size = self.processor.image_processor.size
        most = self.settings.max_pixels or size["longest_edge"]
        fewest = min(self.settings.min_pixels or size["shortest_edge"], most)
        return {"size": {"shortest_edge": fewest, "longest_edge": most}}

    def video_options(self, frames: int) -> dict[str, Any]:
        if not (self.settings.min_pixels or self.settings.max_pixels):
            return {}
        # After Qwen2.5-VL, the bounds are those of all the frames together.
        times = 1 if type(self) is Qwen25 else frames
        return {"size": {edge: n * times for edge, n in self.image_options()["size"].items()}}

    def grid(self, size: tuple[int, int], inputs: Inputs, tokens: int) -> Grid:
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        merged = self.processor.image_processor.merge_size
        return Grid.stretched(rows // merged, columns // merged, size)


class Qwen3(Qwen25):
    """Also adds image features after its first layers, which a mask must cover too."""

    title = "Qwen3-VL"
    model_types = ("qwen3_vl", "qwen3_vl_moe")

    def later_features(self, arguments: Inputs) -> list[torch.Tensor]:
        if arguments.get("visual_pos_masks") is None:
            return []
        nothing = torch.zeros_like(arguments["inputs_embeds"][0])
        in_image = arguments["visual_pos_masks"][0].to(nothing.device)
        return [
            nothing.index_put((in_image,), features.to(nothing))
            for features in arguments["deepstack_visual_embeds"]
        ]

    def later_arguments(self, features: torch.Tensor) -> Inputs:
        everywhere = features.new_ones((1, features.shape[1]), dtype=torch.bool)
        return {"visual_pos_masks": everywhere, "deepstack_visual_embeds": list(features)}


class Qwen35(Qwen25):
    """Most of its layers have linear attention, which carries a state from token to token."""

    title = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")

    def recurrent_part(self, layer: Any) -> Any:
        return getattr(layer, "linear_attn", None)

    def recur(
        self, module: Any, hidden: torch.Tensor, state: State | None
    ) -> tuple[torch.Tensor, State]:
        """A gated delta rule (Yang et al. 2025), whose state includes its convolution's inputs."""
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        (batch, length, _), reach = hidden.shape, module.conv1d.kernel_size[0] - 1
        mixed = module.in_proj_qkv(hidden).mT
        before, memory = state or (mixed.new_zeros((*mixed.shape[:2], reach)), None)
        mixed = torch.cat([before.to(mixed.device), mixed], dim=2)
        convolved = torch.nn.functional.silu(module.conv1d(mixed)[..., reach : reach + length]).mT
        query, key, value = convolved.split([module.key_dim, module.key_dim, module.value_dim], 2)
        copies = module.num_v_heads // module.num_k_heads
        query, key = (
            part.unflatten(2, (module.num_k_heads, -1)).repeat_interleave(copies, dim=2)
            for part in (query, key)
        )
        rate = torch.nn.functional.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
        output, memory = getattr(module, "chunk_gated_delta_rule", torch_chunk_gated_delta_rule)(
            query,
            key,
            value.unflatten(2, (module.num_v_heads, -1)),
            g=-module.A_log.float().exp() * rate,
            beta=module.in_proj_b(hidden).sigmoid(),
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        gate = module.in_proj_z(hidden).reshape(-1, module.head_v_dim)
        output = module.norm(output.reshape(gate.shape), gate).reshape(batch, length, -1)
        return module.out_proj(output), (mixed[..., -reach:].clone(), memory)
