"""Samples of the sizes that the graph singles out, and of the sizes that users really feed.

The ordinary samples are small, so that they are quick. They would never take a branch for sequences longer
than 512, nor show the rounding errors of a sum over a whole photo. The samples here are drawn by the plan of
the first ordinary sample, with other shapes. Those that the source refuses are left out.
"""

from collections.abc import Iterable, Iterator, Sequence

from numpy.random import Generator

from flow2onnx.verify.samples import sizes
from flow2onnx.verify.samples.plans import Plan
from flow2onnx.verify.samples.sampler import Sampler
from flow2onnx.verify.samples.spec import ComparedSize, InputSpec, Role, Sample, Shapes
from flow2onnx.verify.samples.styles import Style

Alternatives = list[Shapes | None]  # Shapes for one sample, in order of preference. None is too large.

_PHOTO_SIZES = ((375, 500), (427, 640), (333, 500), (360, 640), (600, 400), (720, 1280))
_PHOTOS_IF_LARGE = 3
_MOST_BATCH_ELEMENTS = 2**17
_MOST_OUTPUT_ELEMENTS = 2**23


def _first_accepted(
    sampler: Sampler, plan: Plan, alternatives: Iterable[Shapes], rng: Generator
) -> Iterator[Sample]:
    """Yield at most one sample: that of the first of these shapes that the source accepts."""
    for shapes in alternatives:
        if sample := sampler.attempt(sampler.draw(plan._replace(shapes=shapes), rng)):
            yield sample
            return


def around_compared_sizes(sampler: Sampler, rng: Generator) -> Iterator[Sample]:
    """Yield a sample at each size that a dim is compared with, and one on either side of that size.

    If the graph compares two dims with each other, also yield a sample in which they are equal. A size of 0
    is tried only where the graph tests for it.
    """
    specs, plan = sampler.specs, sampler.accepted[0].plan
    wanted: list[Alternatives] = []
    for index, spec in enumerate(specs):
        for compared in spec.hint.compared_sizes:
            if sampler.is_large and not compared.is_of_input:
                continue  # A guess at the input's size is not worth a run of a large model.
            if compared.is_total:
                wanted += _around_total(specs, plan.shapes, index, compared.size)
            else:
                wanted += _around_dim(specs, plan.shapes, index, compared)
    if any(spec.has_role(Role.DIMS_COMPARED) and spec.has_dynamic_dims for spec in specs):
        wanted.append([sizes.all_equal(specs, size) for size in (5, 8)])
    distinct = dict.fromkeys(tuple(filter(None, alternatives)) for alternatives in wanted)
    for alternatives in distinct:
        yield from _first_accepted(sampler, plan, alternatives, rng)


def _around_total(
    specs: Sequence[InputSpec], shapes: Shapes, index: int, total: int
) -> Iterator[Alternatives]:
    """Yield shapes in which the input at `index` has very few elements, `total` elements, and more.

    Other inputs that were declared and drawn with the same shape change along with it.
    """
    old = (specs[index].shape, shapes[index])
    for count in (min(total, 1), total, total + 1):
        new = sizes.with_total(specs[index], count)
        if new is not None:
            yield [tuple(new if (spec.shape, shape) == old else shape for spec, shape in zip(specs, shapes))]


def _around_dim(
    specs: Sequence[InputSpec], shapes: Shapes, index: int, compared: ComparedSize
) -> Iterator[Alternatives]:
    """Yield shapes around a compared size, for each dynamic axis of that input which may be meant."""
    shape = shapes[index]
    for axis, old in sizes.dynamic_sizes(specs[index], shape).items():
        if compared.axis is None or compared.axis % len(shape) == axis:
            for options in _sizes_around(compared.size, old):
                yield [sizes.resized_with_room(specs, shapes, old, new) for new in options]


def _sizes_around(size: int, ordinary: int) -> Iterator[list[int]]:
    """Yield the size itself, one more and one less, each with its alternatives.

    A model's strides may refuse an odd size, so the next multiple of 32 on that side is the alternative. One
    less is left out if the `ordinary` size is below already, and one more if it is above a size of 0 or 1.
    """
    yield [size]
    if ordinary <= size or size > 1:
        yield [size + 1, (size // 32 + 1) * 32]
    if ordinary >= size > 1:
        yield [size - 1, (size - 1) // 32 * 32 or 1]


def of_realistic_sizes(sampler: Sampler, is_light: bool, rng: Generator) -> Iterator[Sample]:
    """Yield one sample of a size that users feed. A model that `is_light` can afford a larger one.

    If the graph resizes an image to a size that it computes with floats, also yield photos of several common
    sizes, since such a size is rounded the wrong way at only some of them.
    """
    specs, plan = sampler.specs, sampler.accepted[0].plan
    if any(spec.has_role(Role.IMAGE, Role.PIXELS, Role.SUMMED) for spec in specs):
        plan = plan._replace(shared_style=Style.PHOTO)
    if sampler.is_large:  # At a high speed, a long text still makes only seconds of sound.
        styles = (Style.FASTEST if style is Style.FAST else style for style in plan.own_styles)
        plan = plan._replace(own_styles=tuple(styles))
    takes_photos = any(sizes.dynamic_axis_count(spec) == 2 for spec in specs)
    growth = _outputs_per_input(sampler)

    def affordable(candidates: Iterable[Shapes]) -> list[Shapes]:
        return [each for each in candidates if growth * sizes.element_count(each) <= _MOST_OUTPUT_ELEMENTS]

    # Even few weights are much work, if they are applied to every pixel of a photo.
    is_convolved = any(s.has_role(Role.IMAGE) and not s.has_role(Role.RESIZED, Role.SUMMED) for s in specs)
    is_light = is_light and not (is_convolved and takes_photos)
    yield from _first_accepted(sampler, plan, affordable(_realistic_shapes(specs, is_light)), rng)

    if takes_photos and any(s.has_role(Role.ROUNDED_SIZE) and s.has_role(Role.RESIZED) for s in specs):
        photo_sizes = _PHOTO_SIZES[:_PHOTOS_IF_LARGE] if sampler.is_large else _PHOTO_SIZES
        for shapes in affordable(sizes.fill(specs, 1, size) for size in photo_sizes):
            yield from _first_accepted(sampler, plan, [shapes], rng)


def _outputs_per_input(sampler: Sampler) -> float:
    """Estimate how many elements of output each element of input makes, as 16 for an upscaling by 4.

    Return 0 if that ratio differs much between the ordinary samples, as the outputs then do not grow in
    step with the inputs.
    """
    ratios = []
    for _, sample in sampler.accepted:
        output_elements = sum(array.size for array in sample.expected.values())
        ratios.append(output_elements / max(sample.size, 1))
    return min(ratios) if max(ratios) < 2 * min(ratios) else 0


def _realistic_shapes(specs: Sequence[InputSpec], is_light: bool) -> list[Shapes]:
    """List shapes that users feed, the likeliest first. The number of dynamic axes tells the kind of data."""
    if any(spec.shape is None for spec in specs):
        return []
    dynamic_axes = max(map(sizes.dynamic_axis_count, specs), default=0)
    options: list[tuple[int, ...]]
    if sizes.takes_signal(specs):
        options = [(48000,), (4096,)] if is_light else [(16000,)]
    elif dynamic_axes > 2:
        options = [(32, 64, 96)]
    elif dynamic_axes == 2:
        options = [(480, 640), (512, 512), (224, 256)] if is_light else [(224, 256)]
    elif dynamic_axes == 1:
        options = [(512,), (128,)] if is_light else [(128,)]
    elif is_light:  # Only the batch is dynamic.
        batches = [sizes.fill(specs, batch, [1]) for batch in (1000, 64)]
        return [shapes for shapes in batches if sizes.element_count(shapes) <= _MOST_BATCH_ELEMENTS]
    else:
        return []
    candidates = [sizes.fill(specs, 1, option) for option in options]
    return [shapes for shapes in candidates if sizes.element_count(shapes) <= sizes.MOST_ELEMENTS]
