"""The tiny models' weights and KV, counted in numbers from their configs alone."""

HIDDEN, VOCABULARY = 128, 512
NORM = ROW = HIDDEN
HEAD = VOCABULARY * HIDDEN
# Four heads of 32 for queries and for the output, and two each for keys and values.
ATTENTION = HIDDEN * (4 + 4 + 2 + 2) * 32
KV = 2 * 2 * 32  # of a token in a layer
MLP = 3 * HIDDEN * 256
LLAMA_LAYER = ATTENTION + MLP + 2 * NORM
LLAMA = 4 * LLAMA_LAYER + NORM + HEAD

EXPERT = 3 * HIDDEN * 64
# Queries and keys have norms too, and the router has a row for each of 16 experts.
MOE_LESS_EXPERTS = 2 * (ATTENTION + 2 * 32 + 2 * NORM + 16 * HIDDEN) + NORM + HEAD
