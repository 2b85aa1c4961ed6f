"""Finding the results of a traced JAX function that are just its arguments, passed through.

Flax's transforms, such as `nnx.jit`, `nnx.remat` and `nnx.scan`, hand every variable of a module to the
function that they wrap, and assign it what comes back. So each weight seems to be written. The *jaxpr*, which
is JAX's list of the traced ops, shows which values came back as they went in.
"""

from typing import Any

# These ops run an inner jaxpr once, on their own operands.
_CALLS = frozenset("jit pjit closed_call checkpoint remat2 custom_jvp_call custom_vjp_call".split())


def forwarded_arguments(jaxpr: Any) -> list[int | None]:
    """Return for each result of a jaxpr the position of the argument that it is, or None if it is computed.

    A result that passes through an op which is not known here counts as computed.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)  # a closed jaxpr holds a jaxpr and its constants
    # The keys are ids because a literal, which may stand wherever a variable does, has no hash.
    positions = {id(variable): position for position, variable in enumerate(jaxpr.invars)}
    for op in jaxpr.eqns:
        for result, operand in zip(op.outvars, _forwarded_operands(op)):
            if operand is not None and id(op.invars[operand]) in positions:
                positions[id(result)] = positions[id(op.invars[operand])]
    return [positions.get(id(result)) for result in jaxpr.outvars]


def _forwarded_operands(op: Any) -> list[int | None]:
    """Return for each result of an op the position of the operand that it is. The list may end early."""
    name, params = op.primitive.name, op.params
    if name in _CALLS:
        return forwarded_arguments(params.get("jaxpr") or params["call_jaxpr"])
    if name == "cond":  # Its first operand chooses the branch, which gets the others.
        by_result = zip(*map(forwarded_arguments, params["branches"]))
        return [None if each[0] is None or len(set(each)) > 1 else each[0] + 1 for each in by_result]
    if name == "while":  # Its operands are the constants of the condition and of the body, and the carry.
        body = enumerate(forwarded_arguments(params["body_jaxpr"]), start=params["body_nconsts"])
        return [found + params["cond_nconsts"] if found == own else None for own, found in body]
    if name == "scan" and "num_carry" in params:
        # Its operands are constants, the carry and the arrays to slice. Its results are the carry and stacks.
        # A carry must come back at its own position. A stack may be the slices of any of the arrays.
        first_sliced = params["num_consts"] + params["num_carry"]
        body = enumerate(forwarded_arguments(params["jaxpr"]), start=params["num_consts"])
        return [
            found if found is not None and (found == own or min(found, own) >= first_sliced) else None
            for own, found in body
        ]
    return []
