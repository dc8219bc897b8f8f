"""The grouping of recordings."""

import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph

from asctool.datasets.splits import find_connected_components


@pytest.mark.parametrize("edge_count", [0, 1, 100, 300, 1000])
def test_connected_components_equal_scipy(edge_count):
    edges = np.random.default_rng(edge_count).integers(300, size=(2, edge_count))
    labels = csgraph.connected_components(coo_array((np.ones(edge_count), edges), (300, 300)), directed=False)[1]
    lowest_nodes = np.unique(labels, return_index=True)[1]
    np.testing.assert_array_equal(find_connected_components(300, edges), lowest_nodes[labels])
