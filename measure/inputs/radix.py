"""Builds the tree of a trace's prefixes."""

from typing import Any

import numpy as np

from kvfill.measure.compiled import compiled

ROOT = -1


@compiled
def grow(tree: Any, leaves: Any, rows: Any, ids: Any) -> int:
    """Fills in the tree, with blocks for its `tokens`, and each row's leaf. Returns its size."""
    owners = np.zeros(len(tree), np.int64)  # a request that has the prefix
    children: Any = {(-1, -1): -1}  # by the parent, and the next ID. A scope's root is below zero.
    size = 0
    for row in range(len(rows)):
        first, count, scope, session = rows[row]
        above, depth = -1 - scope, 0
        while depth < count:
            key = (above, np.int64(ids[first + depth]))
            if key not in children:
                tree[size].parent, tree[size].tokens = max(above, ROOT), count
                children[key], owners[size] = size, row
                above, size = size, size + 1
                break
            node = children[key]
            its_first, _, _, its_session = rows[owners[node]]
            end = min(count, tree[node].tokens)
            while depth < end and ids[first + depth] == ids[its_first + depth]:
                depth += 1
            if depth < tree[node].tokens:  # They part within it, so its first half becomes a node.
                tree[size] = tree[node]
                tree[size].tokens, tree[node].parent, owners[size] = depth, size, owners[node]
                children[key] = size
                children[size, np.int64(ids[its_first + depth])] = node
                node, size = size, size + 1
            tree[node].is_common |= session != its_session
            above = node
        leaves[row] = max(above, ROOT)
    return size
