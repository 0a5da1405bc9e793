import numpy as np

from support.op_cases import case, const
from support.op_families import BOTH, compared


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
