"""Importing this package fills the operator table."""

# ruff: noqa: F401

from opwright.trace.lowerings import copies
from opwright.trace.lowerings.creation import constructors, distributions, random
from opwright.trace.lowerings.elementwise import bounds, casts, divisions, logic, pointwise, powers, special
from opwright.trace.lowerings.indexing import gathers, scatters, subscripts
from opwright.trace.lowerings.linalg import contractions, distances, grouped_products, matrices, small_matrices
from opwright.trace.lowerings.nn import (
    activation_gradients,
    activations,
    attention,
    embeddings,
    loss_gradients,
    losses,
    native_norms,
    normalisations,
    recurrent,
)
from opwright.trace.lowerings.reductions import aggregates, differences, scans, searches, segments, softmaxes
from opwright.trace.lowerings.selection import ranks, sampling
from opwright.trace.lowerings.shapes import joins, padding, rearrangements, slices, views
from opwright.trace.lowerings.spatial import (
    convolutions,
    grid_sampling,
    pooling,
    pooling_gradients,
    resampling,
    windows,
)
