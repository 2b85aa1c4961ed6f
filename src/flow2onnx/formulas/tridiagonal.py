"""Solving a tridiagonal system by Gaussian elimination, in time that grows linearly with its size."""

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.formulas.elementwise import any_of, equal
from flow2onnx.ir import Value


def tridiagonal_solve(
    b: Builder, below: Value, middle: Value, above: Value, right: Value, *, pivoting: bool = True
) -> tuple[Value, Value]:
    """Solve for the right sides [..., n, count]. Return the solution, and whether each matrix is singular.

    Each diagonal is [..., n], and its entry i belongs to row i. So the first entry of `below` and the last of
    `above` are unused. A matrix counts as singular if a pivot is exactly 0, and its solution is then NaN.
    Without `pivoting`, that can also happen to a regular matrix, such as [[0, 1], [1, 0]].

    An *equation* is a vector of three neighbouring coefficients, followed by the right sides. A first Loop
    goes down the rows. Each step keeps the equation that it carries, uses it to eliminate the first unknown
    from the next equation, and carries that one on. With `pivoting`, the two are swapped beforehand if the
    next one has the first coefficient of larger magnitude. A second Loop goes up, and solves each kept
    equation for its first unknown.
    """
    size = b.dim(middle, -1)
    rows = b.range(size)
    bands = [b.where(rows > 0, below, 0), middle, b.where(rows < size - 1, above, 0)]
    equations = b.move_axis(b.concat([*(b.unsqueeze(band, [-1]) for band in bands), right], -1), -2, 0)
    # A last equation of zeros gives the last step one to compare with.
    equations = b.pad(equations, [0] * equations.rank, [1, *[0] * (equations.rank - 1)])

    def part(equation: Value, start: int, end: int | None = None) -> Value:
        """Return the entries from `start` up to `end`, or just the one at `start`."""
        return b.slice(equation, [start], [end or start + 1], [-1])

    def moved_on(equation: Value) -> Value:
        """Drop the first coefficient, which is 0, and append a 0 for the next unknown."""
        zero = b.expand(b.const(0, right.dtype), b.shape(part(equation, 0)))
        moved = b.concat([part(equation, 1, 3), zero, part(equation, 3, END)], -1)
        return b.assume(moved, equation.known_shape)

    def eliminate(i: Value, carried: Value) -> list[Value | None]:
        kept, other = carried, b.gather(equations, i + 1)
        if pivoting:
            swaps = b.op("Abs", part(other, 0)) > b.op("Abs", part(kept, 0))
            kept, other = b.where(swaps, other, kept), b.where(swaps, kept, other)
        return [None, moved_on(other - part(other, 0) / part(kept, 0) * kept), kept]

    first = b.gather(equations, 0)
    _, triangle = b.loop(eliminate, [moved_on(first)], count=size)
    # A Loop without iterations leaves the shape of its stack open.
    triangle = b.reshape(triangle, [size, *b.dims(first)])

    def substitute(index: Value, second: Value, third: Value) -> list[Value | None]:
        """Solve one equation for its first unknown, given the values of its second and its third."""
        equation = b.gather(triangle, size - 1 - index)
        rest = part(equation, 3, END) - part(equation, 1) * second - part(equation, 2) * third
        solved = b.assume(rest / part(equation, 0), second.known_shape)
        return [None, solved, second, solved]

    zeros = b.expand(b.const(0, right.dtype), [*b.dims(right)[:-2], b.dim(right, -1)])
    *_, upwards = b.loop(substitute, [zeros, zeros], count=size)
    solution = b.move_axis(b.gather(b.reshape(upwards, [size, *b.dims(zeros)]), size - 1 - rows), 0, -2)
    is_singular = any_of(b, equal(b, part(triangle, 0), 0), [0, -1])
    solution = b.where(b.unsqueeze(is_singular, [-2, -1]), float("nan"), solution)
    return b.assume(solution, right.known_shape), is_singular
