"""Transposition: the derivative of a contraction is a contraction."""

from collections.abc import Iterable, Iterator, Sequence

from torchbp.plan.steps import Contract, Operand


def transpose_tree(
    products: Sequence[Contract], wanted: Iterable[Operand]
) -> Iterator[tuple[Operand, Operand, Contract | None]]:
    """The downward pass of a tree of `products`: the derivatives of its last result, the total.

    Yields each operand on the way to a `wanted` one, its derivative, and the step that makes that
    if it is new. Where the operand is a message, its derivative is the message coming back.
    """
    on_the_way = set(wanted)
    for result, left, right in products:
        if left in on_the_way or right in on_the_way:
            on_the_way.add(result)
    derivatives: dict[Operand, Operand] = {}
    for result, left, right in reversed(products):
        above = derivatives.pop(result, None)
        for operand, sibling in ((left, right), (right, left)):
            if operand not in on_the_way:
                continue
            if above is None:
                derivatives[operand] = sibling
                yield operand, sibling, None
            else:
                batched = above.batched or sibling.batched
                derivative = derivatives[operand] = Operand(operand.scope, batched, operand.support)
                yield operand, derivative, Contract(derivative, above, sibling)
