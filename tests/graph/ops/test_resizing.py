import numpy as np

from support.op_cases import case, const
from support.op_families import compared


@compared(4e-6)
def test_resizing(draw):
    for form in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        for old, new in (((3, 4), (6, 12)), (draw.sizes(2, 5, 12), draw.sizes(2, 2, 14)), ((1, 7), (3, 1))):
            images, dy = draw.floats(2, *old, 2), draw.floats(2, *new, 2)
            for name in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"):
                yield case(name, images=images, size=const(new), **form)
                original = {"size": const(old)} if "Nearest" in name else {"original_image": images}
                yield case(f"{name}Grad", grads=dy, **original, **form)
            if "half_pixel_centers" not in form and 1 not in old:
                yield case("ResizeArea", images=images, size=const(new), **form)
    for name in ("ResizeNearestNeighbor", "ResizeBilinear"):
        yield case(name, images=draw.ints(0, 256, 1, 3, 3, 1, dtype=np.uint8), size=const([4, 5]))


@compared(1e-5)
def test_scaling_and_translating(draw):
    images, dy = draw.floats(2, 7, 5, 2), draw.floats(2, 4, 8, 2)
    for kernel, antialias in (
        ("triangle", True),
        ("keyscubic", False),
        ("lanczos3", True),
        ("lanczos5", False),
    ):
        settings = {"scale": np.float32([0.6, 1.4]), "translation": draw.floats(2)}
        settings |= {"kernel_type": kernel, "antialias": antialias}
        yield case("ScaleAndTranslate", images=images, size=const([4, 8]), **settings)
        yield case("ScaleAndTranslateGrad", grads=dy, original_image=images, **settings)
