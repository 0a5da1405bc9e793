"""Resizing images, in TensorFlow's three conventions, and the gradient ops."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph import platforms
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, Unsupported, ints

# For each output pixel along one axis, the input pixels that it mixes and their weights: both [outputs, taps].
Taps = tuple[np.ndarray, np.ndarray]
Kernel = Callable[[int, int, bool, bool], Taps]
_MAX_TAPS = 16
_CUBIC_TABLE = 1024  # TensorFlow looks its cubic weights up in a table of this many steps


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    ends = int(align_corners and new > 1)
    return np.float32(old - ends) / np.float32(new - ends)


def _sources(old: int, new: int, align_corners: bool, half_pixel: bool) -> np.ndarray:
    """Where each output pixel lies in the input. TensorFlow's float32 rounding decides which pixels are near."""
    shift = np.float32(0.5 * half_pixel)
    return (np.arange(new, dtype=np.float32) + shift) * _scale(old, new, align_corners) - shift


def _nearest(old: int, new: int, align_corners: bool, half_pixel: bool) -> Taps:
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel)) * _scale(
        old, new, align_corners
    )
    return np.floor(places.astype(float) + 0.5 * align_corners)[:, None], np.ones((new, 1))


def _linear(old: int, new: int, align_corners: bool, half_pixel: bool) -> Taps:
    places = _sources(old, new, align_corners, half_pixel)[:, None]
    pixels = np.floor(places) + np.arange(2)
    return pixels, 1 - np.abs(places - pixels)


def _cubic(old: int, new: int, align_corners: bool, half_pixel: bool) -> Taps:
    places = _sources(old, new, align_corners, half_pixel)[:, None]
    pixels = np.floor(places) + np.arange(-1, 3)
    x = np.abs(np.rint((places - np.floor(places)) * _CUBIC_TABLE) / _CUBIC_TABLE - np.arange(-1, 3))
    a = -0.5 if half_pixel else -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)
    if half_pixel:  # the older form repeats the edge pixel instead
        weights *= (pixels >= 0) & (pixels < old)
        weights /= weights.sum(1, keepdims=True)
    return pixels, weights


def _area(old: int, new: int, align_corners: bool, _half_pixel: bool) -> Taps:
    scale = _scale(old, new, align_corners)
    edges = np.arange(new + 1, dtype=np.float32)[:, None] * scale
    pixels = np.floor(edges[:-1]) + np.arange(np.ceil(scale) + 1)
    return pixels, np.maximum(np.minimum(pixels + 1, edges[1:]) - np.maximum(pixels, edges[:-1]), 0) / scale


def _matrix(kernel: Kernel, old: int, new: int, align_corners: bool, half_pixel: bool) -> np.ndarray:
    """Resizing one axis is a product with this matrix, of [new, old]. Its gradient is one with the transpose."""
    pixels, weights = kernel(old, new, align_corners, half_pixel)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], pixels.clip(0, old - 1).astype(int)), weights)
    return matrix


def _mix(images: Tensor, matrix: np.ndarray, axis: int) -> Tensor:
    """Accelerators are quickest at the product itself, and the CPU at gathering its few terms that are not 0."""
    taps = np.count_nonzero(matrix, 1).max()
    pixels = np.argsort(matrix == 0, 1, kind="stable")[:, :taps].astype(np.int32)
    weights = np.take_along_axis(matrix, pixels, 1).reshape(len(matrix), *[1] * (3 - axis), taps)
    if np.all(weights == 1) and taps == 1:
        return jnp.take(images, pixels[:, 0], axis, mode="clip")
    if platforms.current() != "cpu" or taps > _MAX_TAPS:
        return jnp.moveaxis(jnp.tensordot(images, matrix, (axis, 1)), -1, axis)
    return sum(jnp.take(images, pixels[:, tap], axis, mode="clip") * weights[..., tap] for tap in range(taps))


def _forward(kernel: Kernel) -> Callable[..., Tensor]:
    def run(
        images: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Tensor:
        images = images if kernel is _nearest else images.astype(np.float32)
        for axis, new in enumerate(ints(size), 1):
            images = _mix(
                images, _matrix(kernel, images.shape[axis], new, align_corners, half_pixel_centers), axis
            )
        return images

    return run


def _backward(kernel: Kernel) -> Callable[..., Tensor]:
    def run(
        dy: Tensor, original: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Tensor:
        """`original` is the images, or for the nearest neighbour only their size."""
        size, dtype = (
            (ints(original), dy.dtype) if kernel is _nearest else (original.shape[1:3], original.dtype)
        )
        for axis, old in enumerate(size, 1):
            dy = _mix(dy, _matrix(kernel, old, dy.shape[axis], align_corners, half_pixel_centers).T, axis)
        return dy.astype(dtype)

    return run


for _name, _kernel in {"NearestNeighbor": _nearest, "Bilinear": _linear, "Bicubic": _cubic}.items():
    op(f"Resize{_name}")(_forward(_kernel))
    op(f"Resize{_name}Grad")(_backward(_kernel))
op("ResizeArea")(_forward(_area))


@op("ScaleAndTranslate")
def scale_and_translate(
    images: Tensor,
    size: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    """What `tf.compat.v2.image.resize` uses to antialias."""
    methods = {"triangle": "linear", "keyscubic": "cubic", "lanczos3": "lanczos3", "lanczos5": "lanczos5"}
    if kernel_type.lower() not in methods:
        raise Unsupported(f"its kernel_type is {kernel_type}")
    shape, method = (len(images), *ints(size), images.shape[3]), methods[kernel_type.lower()]
    return jax.image.scale_and_translate(
        images.astype(np.float32), shape, (1, 2), scale, shift, method, antialias
    )


@op("ScaleAndTranslateGrad")
def scale_and_translate_grad(
    dy: Tensor,
    images: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    def forward(images: Tensor) -> Tensor:
        size = np.array(dy.shape[1:3])
        return scale_and_translate(images, size, scale, shift, kernel_type=kernel_type, antialias=antialias)

    return jax.vjp(forward, images)[1](dy)[0]
