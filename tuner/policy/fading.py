"""How soon what is learned of the text fades. Everything that follows the text shares these."""

PRIOR_TOKENS = 32
"""A request's own text outweighs what earlier ones taught after about this many tokens."""
KEPT_IN_A_REQUEST = 0.985
KEPT_OVERALL = 0.9995
"""Of a sum, at each token."""
