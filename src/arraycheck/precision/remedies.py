"""The way out of each cause: a rewrite where the operations show a well-known trap.

A rewrite is named only if the values fit it too, such as a 1 that is subtracted from an `exp`.
Otherwise the remedy is a wider type, which always helps.
"""

from .evidence import Evidence, common_name, is_addition

# What to write for the difference between 1 and a function's value.
_ONE_MINUS = {
    "exp": "write expm1(x) for exp(x) - 1",
    "cos": "write 2 * sin(x / 2)**2 for 1 - cos(x)",
    "cosh": "write 2 * sinh(x / 2)**2 for cosh(x) - 1",
    "erf": "write erfc(x) for 1 - erf(x), and erfc(-x) for 1 + erf(x)",
    "sigmoid": "write sigmoid(-x) for 1 - sigmoid(x)",
    "tanh": "write 2 * sigmoid(-2 * x) for 1 - tanh(x), and 2 * sigmoid(2 * x) for 1 + tanh(x)",
}
_SHIFT_OR_SCALE = frozenset({"add", "mul", "div", "convert_element_type"})
_CONJUGATE = (
    "multiply and divide by the sum of the two terms, so that the root is squared: "
    "sqrt(a) - b is (a - b**2) / (sqrt(a) + b), with a - b**2 simplified by hand"
)
_FUNCTIONS = {
    "acos": "near 1 the cosine has lost the angle: get it from arctan2 of its sine and cosine",
    "euclidean_dist": "pass compute_mode='donot_use_mm_for_euclid_dist' to cdist",
    "polyval": "evaluate the polynomial in its factors, or about a nearer point",
}


def for_cancellation(evidence: Evidence, wider: str) -> str:
    """Return the remedy for a difference of nearly equal numbers."""
    if evidence.phase == "backward":  # the user did not write this subtraction
        return f"compute this line in {wider}"
    elements = evidence.hop.elements
    makers = [evidence.makers(position) for position in elements]
    nearest = [names[0] for names in makers if names]
    is_from_one = any(abs(own) == 1 == abs(exact) for own, exact in elements.values())
    if is_from_one and len(nearest) == 1:
        if nearest[0] in _ONE_MINUS:
            return _ONE_MINUS[nearest[0]]
        sources = next(names for names in makers if names)
        if sources[:2] == ["pow", "tanh"]:
            return "write 1 / cosh(x)**2 for 1 - tanh(x)**2"
        if "erf" in sources and set(sources[: sources.index("erf")]) <= _SHIFT_OR_SCALE:
            return "write erfc(x) / 2 for 1 - (1 + erf(x)) / 2, and erfc(x) for 1 - erf(x)"
        if nearest[0] == "pow" and _has_base_near_one(evidence):
            return "write expm1(n * log1p(x)) for (1 + x)**n - 1"
    if "sqrt" in nearest:
        return _CONJUGATE
    if nearest == ["log", "log"]:
        return "write log1p((a - b) / b) for log(a) - log(b), with a - b simplified by hand"
    if nearest == ["exp", "exp"]:
        return "write exp(b) * expm1(a - b) for exp(a) - exp(b)"
    if nearest == ["pow", "pow"] and all("sum" not in names for names in makers):
        return f"factor it, as in (a - b) * (a + b) for a**2 - b**2, or compute it in {wider}"
    if len(makers) == 2 and all(_is_second_moment(names) for names in makers):
        if any("dot" in names for names in makers) or nearest == ["sum", "sum"]:
            return "subtract first and multiply afterwards: centre the data, or take differences"
        return "use two passes: subtract the mean first, as in mean((x - mean(x))**2)"
    return f"rearrange it so that the large parts cancel exactly, or compute both sides in {wider}"


def _is_second_moment(makers: list[str]) -> bool:
    return "dot" in makers or ("sum" in makers and ("pow" in makers or "mul" in makers))


def _has_base_near_one(evidence: Evidence) -> bool:
    powers = [hop for hop in evidence.earlier()[:1] if common_name(hop.step.op) == "pow"]
    return any(abs(hop.elements.get(0, (0, 0))[1] - 1) < 0.1 for hop in powers)


def for_near_one(evidence: Evidence, wider: str) -> str:
    """Return the remedy for a logarithm or a power of a number near 1."""
    hop = next(iter(evidence.earlier()), None)
    maker = None if hop is None else common_name(hop.step.op)
    if evidence.name == "pow":
        if hop is not None and is_addition(hop):
            return "write exp(n * log1p(x)) for (1 + x)**n"
    elif maker == "sigmoid":
        return "write log_sigmoid(x) for log(sigmoid(x))"
    elif hop is not None and is_addition(hop):
        return "write log1p(x) for log(1 + x)"
    elif maker == "div":
        return "write log1p((a - b) / b) for log(a / b), with a - b simplified by hand"
    return f"compute the operand's difference from 1 directly and use log1p, or use {wider}"


def for_rounded_terms(evidence: Evidence, wider: str) -> str:
    """Return the remedy for a sum or a product in which the errors of the terms add up."""
    widen = f"compute the terms and {evidence.op} in {wider}"
    term = next(iter(evidence.earlier()), None)
    if evidence.name == "prod" and term and is_addition(term) and abs(term.exact - 1) < 0.1:
        return f"write exp(sum(log1p(x))) for a product of 1 + x, or {widen}"
    return widen


def for_range(evidence: Evidence, *, overflows: bool) -> str:
    """Return the remedy for an overflow or an underflow."""
    name, hop = evidence.name, evidence.hop
    later = {common_name(h.step.op) for h in evidence.hops[evidence.position + 1 :]}
    wider = "float32" if hop.dtype == "float16" else "float64"  # bfloat16 has float32's range
    if evidence.phase == "backward" and not overflows:
        return f"scale the loss up and the gradients back down, or compute it in {wider}"
    if name in ("softmax", "sigmoid") and "log" in later:
        return f"write log_{name}(x) for log({name}(x))"
    if name == "exp" and "sum" in later:
        return "subtract the maximum before exp, or use logsumexp"
    if name == "prod" or (name == "mul" and evidence.makers(hop.followed or 0)[:3] == ["mul"] * 3):
        return "add logarithms in place of multiplying"
    if name == "norm" or (name in ("pow", "mul", "dot") and later & {"sqrt", "rsqrt"}):
        return f"divide by the largest magnitude before squaring, or compute it in {wider}"
    return f"rescale the operands, or compute this and what uses it in {wider}"


def for_solver(evidence: Evidence, wider: str) -> str:
    """Return the remedy for a linear problem that is ill-conditioned."""
    program = evidence.runs.program
    for number in evidence.ancestors(30):
        step = program.steps[number]
        if common_name(step.op) == "dot" and evidence.multiplies_by_itself(number):
            return (
                "A.T @ A has the square of A's condition number: give A itself to lstsq, QR or "
                f"SVD, or form the product and solve in {wider}"
            )
    return f"build the matrix and solve in {wider}, or scale or regularize it"


def for_function(evidence: Evidence, wider: str) -> str:
    """Return the remedy for any other function that is sensitive to its operand."""
    if evidence.phase == "backward":
        return f"compute this line in {wider}"
    return _FUNCTIONS.get(evidence.name, f"compute its operand, and {evidence.op} too, in {wider}")
