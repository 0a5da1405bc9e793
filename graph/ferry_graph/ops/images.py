"""Cropping images to boxes, choosing among boxes, and colours."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.indexing import check_indices
from ferry_graph.ops.maths import quotient
from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Padded, Tensor, Unsupported, ints


def _crop(
    images: Tensor, boxes: Tensor, owners: Tensor, size: tuple[int, ...], method: str, outside: float
) -> Tensor:
    """Boxes are (top, left, bottom, right), as fractions of the image that `owners` names."""
    if method not in ("bilinear", "nearest"):
        raise Unsupported(f"its method is {method}")

    def places(axis: int) -> tuple[Tensor, Tensor]:
        start, end, last = boxes[:, axis, None], boxes[:, axis + 2, None], images.shape[axis + 1] - 1
        found = 0.5 * (start + end) * last
        if size[axis] > 1:
            step = quotient((end - start) * last, size[axis] - 1)
            found = start * last + jnp.arange(size[axis], dtype=np.float32) * step
        return jnp.expand_dims(found, 2 - axis), jnp.expand_dims((found >= 0) & (found <= last), 2 - axis)

    def pixels(y: Tensor, x: Tensor) -> Tensor:
        index = owners[:, None, None], y.astype(np.int32), x.astype(np.int32)
        return jnp.asarray(images, np.float32).at[index].get(mode="clip", wrap_negative_indices=False)

    def between(place: Tensor, value_at: Callable[[Tensor], Tensor]) -> Tensor:
        low, high = value_at(jnp.floor(place)), value_at(jnp.ceil(place))
        return low + (high - low) * (place - jnp.floor(place))[..., None]

    (y, y_inside), (x, x_inside) = places(0), places(1)
    if method == "nearest":
        crops = pixels(lax.round(y), lax.round(x))
    else:
        crops = between(y, lambda row: between(x, lambda column: pixels(row, column)))
    return jnp.where((y_inside & x_inside)[..., None], crops, outside)


@op("CropAndResize")
def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    owners: Tensor,
    size: Tensor,
    *,
    check: Check,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    check_indices(check, owners, len(images), "a box's image")
    return _crop(images, boxes, owners, ints(size), method, extrapolation_value)


@op("CropAndResizeGradImage")
def crop_grad_image(
    dy: Tensor, boxes: Tensor, owners: Tensor, shape: Tensor, *, T: np.dtype, method: str = "bilinear"
) -> Tensor:
    zeros = jnp.zeros(ints(shape), T)
    return jax.vjp(lambda images: _crop(images, boxes, owners, dy.shape[1:3], method, 0), zeros)[1](dy)[0]


@op("CropAndResizeGradBoxes")
def crop_grad_boxes(dy: Tensor, images: Tensor, boxes: Tensor, owners: Tensor) -> Tensor:
    return jax.vjp(lambda boxes: _crop(images, boxes, owners, dy.shape[1:3], "bilinear", 0), boxes)[1](dy)[0]


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, least: Tensor = -np.inf
) -> Padded:
    """The best boxes, of which none overlaps a better one by `overlap` or more (intersection over union)."""
    lows, highs = jnp.minimum(boxes[:, :2], boxes[:, 2:]), jnp.maximum(boxes[:, :2], boxes[:, 2:])
    areas = jnp.prod(highs - lows, 1)

    def choose(remaining: Tensor, _: None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        best = jnp.argmax(jnp.where(remaining, scores, -np.inf)).astype(np.int32)
        shared = jnp.prod(jnp.maximum(jnp.minimum(highs, highs[best]) - jnp.maximum(lows, lows[best]), 0), 1)
        ratios = jnp.where(shared > 0, shared / (areas + areas[best] - shared), 0)
        return (remaining & (ratios < overlap)).at[best].set(False), (best, remaining[best])

    if not len(boxes):
        return Padded.rows(jnp.zeros(ints(limit), np.int32), jnp.int32(0))
    _, (chosen, valid) = lax.scan(choose, scores > least, length=ints(limit)[0])
    return Padded.rows(jnp.where(valid, chosen, 0), valid.sum())


@op("NonMaxSuppression")
def old_suppress(boxes: Tensor, scores: Tensor, limit: Tensor, *, iou_threshold: float = 0.5) -> Padded:
    return suppress(boxes, scores, limit, np.float32(iou_threshold))


@op("NonMaxSuppressionV4")
def suppress_and_count(
    *inputs: Tensor, pad_to_max_output_size: bool = False
) -> tuple[Tensor | Padded, Tensor]:
    chosen = suppress(*inputs)
    return chosen.data if pad_to_max_output_size else chosen, chosen.sizes[0]


@op("AdjustContrastv2")
def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = jnp.mean(images, (-3, -2), keepdims=True)
    return ((images - mean) * factor + mean).astype(images.dtype)


@op("RGBToHSV")
def rgb_to_hsv(images: Tensor) -> Tensor:
    red, green, blue = jnp.unstack(images, axis=-1)
    value, spread = jnp.max(images, -1), jnp.ptp(images, -1)
    sixth = 1 / (6 * jnp.where(spread > 0, spread, 1))
    hue = jnp.select(
        [red == value, green == value],
        [sixth * (green - blue), sixth * (blue - red) + 2 / 6],
        sixth * (red - green) + 4 / 6,
    )
    saturation = jnp.where(value > 0, spread / jnp.where(value > 0, value, 1), 0)
    return jnp.stack([jnp.where(hue < 0, hue + 1, hue), saturation, value], -1)


@op("HSVToRGB")
def hsv_to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = jnp.split(images, 3, -1)
    distances = jnp.abs(6 * hue - jnp.array([3, 2, 4], images.dtype))
    pure = jnp.clip(jnp.concatenate([distances[..., :1] - 1, 2 - distances[..., 1:]], -1), 0, 1)
    return (1 - saturation + saturation * pure) * value


@op("AdjustHue")
def adjust_hue(images: Tensor, delta: Tensor) -> Tensor:
    hsv = rgb_to_hsv(images)
    return hsv_to_rgb(hsv.at[..., 0].set(((hsv[..., 0] + delta) % 1).astype(images.dtype)))


@op("AdjustSaturation")
def adjust_saturation(images: Tensor, scale: Tensor) -> Tensor:
    hsv = rgb_to_hsv(images)
    return hsv_to_rgb(hsv.at[..., 1].set(jnp.clip(hsv[..., 1] * scale, 0, 1).astype(images.dtype)))
