"""Allocates a layer's matrices, plain or packed, and declares how each is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from graftwork.api import Conversion, Matrix, ModelContext, Packed, Packing, Recipe
from graftwork.layers.cuts import Cut
from graftwork.layers.shares import Share, split

Weight = Tensor | Packed


def stack_rows(context: ModelContext, cuts: Sequence[Cut]) -> list[Weight]:
    """The matrices one above another, in one weight for each run of those that are packed alike."""

    def kind(pair: tuple[Cut, Recipe | None]) -> tuple[Packing | None, str]:
        packing = packing_of(*pair)
        return packing, pair[0].matrix.name if packing and packing.reordered else ""

    weights = []
    for (packing, _), group in groupby((_with_recipe(context, cut) for cut in cuts), kind):
        run, start = list(group), 0
        shape = sum(cut.rows.size for cut, _ in run), run[0][0].inputs.size
        # Only layers' weights are offloaded.
        place = replace(context, offload=None) if cuts[0].matrix.role == "vocabulary" else context
        weights.append(allocate(place, packing, shape))
        for cut, recipe in run:
            declare(context, cut, recipe, weights[-1][start : start + cut.rows.size])
            start += cut.rows.size
    return weights


def _with_recipe(context: ModelContext, cut: Cut) -> tuple[Cut, Recipe | None]:
    """A rank's inputs lie in every group of a reordered matrix, so ranks divide its columns."""
    recipe, size = recipe_for(context, cut.matrix), cut.inputs.whole
    # All ranks must decide alike, so nothing here depends on this one's share.
    if context.ranks and not cut.inputs.is_whole and size >= 32 * context.ranks.size:
        whole = packing_of(replace(cut, inputs=Share.of(size)), recipe)
        if whole and whole.reordered:
            cut = replace(cut, inputs=split(context, size, cut.matrix.name), as_held=True)
    return cut, recipe


def recipe_for(context: ModelContext, matrix: Matrix) -> Recipe | None:
    quantization = context.quantization
    recipe = quantization.recipe(matrix) if quantization else None
    if not isinstance(recipe, Recipe | None):
        raise TypeError(f"recipe() must give a Recipe or None, not {type(recipe).__name__}.")
    return recipe


def packing_of(cut: Cut, recipe: Recipe | None) -> Packing | None:
    """None if it comes plain, or must be unpacked since kernels can't take it."""
    matrix = cut.matrix
    if not (recipe and recipe.packing) or matrix.role == "plain":
        return None
    packing = recipe.packing
    fits = matrix.shape[-1] % 32 == 0 and packing.group % 16 == 0
    if not fits or (packing.reordered and matrix.role == "vocabulary"):
        return None
    return cut.packing(packing)


def allocate(context: ModelContext, packing: Packing | None, shape: Sequence[int]) -> Weight:
    (*rows, inputs), device = shape, context.device
    if not packing:
        return context.empty_matrix(shape, context.dtype)
    codes = context.empty_matrix([*rows, inputs * packing.bits // 8], torch.uint8)
    scales = codes.new_empty(*rows, inputs // packing.group, dtype=packing.scale_dtype)
    return Packed(
        packing,
        codes,
        scales,
        offsets=torch.empty_like(scales) if packing.offsets else None,
        order=codes.new_empty(inputs, dtype=torch.int32) if packing.reordered else None,
        values=torch.tensor(packing.values).float().to(device) if packing.bits == 4 else None,
    )


def declare(context: ModelContext, cut: Cut, recipe: Recipe | None, place: Weight) -> None:
    """`place` is what `cut` is loaded into."""
    matrix = cut.matrix
    if not recipe and isinstance(place, Tensor):
        context.weights[matrix.name] = place.mT if matrix.transposed else place
        if not cut.is_whole:
            context.conversions[matrix.name] = Conversion(
                matrix.plain_shape, [matrix.name], lambda stored: [_cut_as_stored(cut, stored)]
            )
        return
    places = tensors_of(matrix.name, place)
    context.weights.update(places)
    if isinstance(place, Packed):
        context.packed.update(places)
    if recipe:
        follow(
            context,
            recipe,
            list(places),
            lambda made: tensors_like(place, part_for(place, cut, made)),
        )


def _cut_as_stored(cut: Cut, stored: Tensor) -> Tensor:
    return cut.of_plain(stored.mT).mT if cut.matrix.transposed else cut.of_plain(stored)


def part_for(place: Weight, cut: Cut, made: Weight) -> Weight:
    """This rank's part of a whole matrix."""
    if cut.is_whole:
        return made
    if isinstance(made, Packed) and isinstance(place, Packed):
        return cut.of_packed(made)
    [plain] = tensors_like(place, made)
    return cut.of_plain(plain)


def follow(
    context: ModelContext,
    recipe: Recipe,
    names: Sequence[str],
    divide: Callable[[Weight], Sequence[Tensor]],
) -> None:
    """Have the recipe's result fill these weights."""
    together = list(recipe.stored) if len(recipe.stored) > 1 else ()

    def convert(*stored: Tensor) -> Sequence[Tensor]:
        return divide(recipe.convert(*stored))

    for name, shape in recipe.stored.items():
        any_length = name in recipe.any_length
        context.conversions[name] = Conversion(shape, names, convert, together, any_length)


def tensors_of(name: str, weight: Weight) -> dict[str, Tensor]:
    """By their keys in `ModelContext.weights`."""
    if isinstance(weight, Tensor):
        return {name: weight}
    fields = {field: getattr(weight, field) for field in ("scales", "offsets", "codes", "order")}
    return {f"{name}:{field}": tensor for field, tensor in fields.items() if tensor is not None}


def tensors_like(place: Weight, made: Weight) -> list[Tensor]:
    """The values for `tensors_of` the place."""
    if isinstance(place, Tensor) and isinstance(made, Packed):
        plain = replace(made, values=None).unpack()
        return [plain if made.order is None else plain[..., made.order.argsort()]]
    return list(tensors_of("", made).values())
