"""Tiny models that read images, with their projectors, and pictures to show them."""

import base64
import io

import gguf
import numpy as np
from PIL import Image

from support import families
from support.tiny import WIDTH

PATCH = 4


def write_qwen_vl(path):
    writer = families.start(path, "qwen2vl", 2)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    biases = {f"attn_{name}.bias": families.LINE for name in "qkv"}
    layer = families.attention() | biases | families.DENSE | {"ffn_norm.weight": families.LINE}
    return families.finish(path, writer, [layer] * 2)


def write_qwen_projector(path, seed=0):
    """A picture of w by h pixels takes w * h / 64 cells, and max(w, h) / 8 positions."""
    shapes = {
        "v.patch_embd.weight.1": (WIDTH, 3, PATCH, PATCH),
        "mm.0.weight": (WIDTH, 4 * WIDTH),
        "mm.0.bias": (WIDTH,),
        "mm.2.weight": (WIDTH, WIDTH),
        "mm.2.bias": (WIDTH,),
    }
    return _write_projector(path, "qwen2vl_merger", shapes, seed)


def write_gemma_projector(path, seed=0):
    """Any picture takes 16 cells, which all attend to each other."""
    shapes = {
        "v.patch_embd.bias": (WIDTH,),
        "v.position_embd.weight": (256, WIDTH),
        "mm.soft_emb_norm.weight": (WIDTH,),
        "mm.input_projection.weight": (WIDTH, WIDTH),
    }
    return _write_projector(path, "gemma3", shapes, seed)


FAMILIES = {
    "m-rope": (write_qwen_vl, write_qwen_projector),
    "m-rope-hybrid": (lambda path: families.write_qwen(path, head=True), write_qwen_projector),
    "non-causal": (lambda path: families.write_sliding(path, window=64), write_gemma_projector),
}


def write_pair(folder, family="m-rope"):
    write_model, write_projector = FAMILIES[family]
    return write_model(folder / "model.gguf"), write_projector(folder / "mmproj.gguf")


def picture(seed, width=64, height=48):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def base64_of(data):
    return base64.b64encode(data if isinstance(data, bytes) else saved(data)).decode()


def address_of(data):
    return data if isinstance(data, str) else f"data:image/png;base64,{base64_of(data)}"


def showing(*images, text="w1 w2 w3"):
    parts = [{"type": "image_url", "image_url": {"url": address_of(image)}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _write_projector(path, kind, shapes, seed):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_image_size(16 * PATCH)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(2 * WIDTH)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    block = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    block |= {"ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
    block |= {"ln1": (WIDTH,), "ln2": (WIDTH,)}
    shapes = shapes | {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH)}
    for name, shape in block.items():
        shapes |= {f"v.blk.0.{name}.weight": shape, f"v.blk.0.{name}.bias": shape[:1]}
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.3, shape).astype(np.float32))
    return families.tiny.write(path, writer, {})
