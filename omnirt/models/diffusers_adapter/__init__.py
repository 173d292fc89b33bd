"""Serves diffusers' Qwen-Image, Flux and Wan pipelines from their published layouts. Start with `spec`."""

from omnirt.pipelines.registry import Family, diffusers_class

FAMILY = Family(
    name="Qwen-Image, Flux, Wan",
    role="diffusion",
    target="omnirt.models.diffusers_adapter.spec:AdapterSpec",
    # It matches every diffusers checkpoint, so that its spec can say why it refuses one.
    matches=lambda checkpoint, download: diffusers_class(checkpoint, download) is not None,
    fallback=True,
    requires={"diffusers": "diffusion"},
    tiny={
        "qwen-image": "omnirt.models.diffusers_adapter.tiny:write_qwen_image",
        "flux": "omnirt.models.diffusers_adapter.tiny:write_flux",
        "wan": "omnirt.models.diffusers_adapter.tiny:write_wan",
    },
)
