import numpy as np

from support.op_cases import case, const
from support.op_families import BOTH, compared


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


@compared(4e-6)
def test_cropping(draw):
    images, owners = draw.floats(2, 6, 8, 2), draw.ints(0, 2, 6)
    boxes = np.concatenate([draw.uniform(-0.2, 1.2, 5, 4), np.float32([[0, 0, 1, 1]])])
    for size in ((3, 4), (1, 7)):
        dy, where = draw.floats(6, *size, 2), {"boxes": boxes, "box_ind": owners}
        for method in ("bilinear", "nearest"):
            yield case(
                "CropAndResize",
                image=images,
                crop_size=const(size),
                method=method,
                extrapolation_value=7.0,
                **where,
            )
            yield case(
                "CropAndResizeGradImage",
                grads=dy,
                image_size=const(images.shape),
                T=np.float32,
                method=method,
                **where,
            )
        yield case("CropAndResizeGradBoxes", grads=dy, image=images, **where)


@compared()
def test_non_max_suppression(draw):
    found = {"boxes": draw.uniform(0, 1, 30, 4), "scores": draw.floats(30), "iou_threshold": np.float32(0.2)}
    yield case("NonMaxSuppressionV2", max_output_size=const(5), **found)
    found |= {"max_output_size": const(40), "score_threshold": np.float32(-0.5)}
    yield case("NonMaxSuppressionV3", **found)
    for padded in BOTH:
        yield case("NonMaxSuppressionV4", pad_to_max_output_size=padded, **found)


@compared()
def test_colours(draw):
    images = draw.uniform(0, 1, 2, 3, 4, 3)
    images[0, 0, :2] = [[0], [0.5]]  # black and grey have no hue
    yield case("RGBToHSV", images=images)
    yield case("HSVToRGB", images=images)
    yield case("AdjustContrastv2", images=images, contrast_factor=draw.positive())
    yield case("AdjustHue", images=images, delta=np.float32(-0.3))
    yield case("AdjustSaturation", images=images, scale=np.float32(1.5))
