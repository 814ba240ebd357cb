"""Arrays that are meant for variables."""

from collections import UserDict

import numpy as np

from opwright.graph.core.specs import spec_of
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake


class WeightsDict(UserDict[Variable, np.ndarray]):
    """A dictionary for `write_variables_data`, which checks each array's shape and dtype as it is put in."""

    def __setitem__(self, key: Variable, value: np.ndarray) -> None:
        expected = spec_of(key.shape_on_host, key.dtype)
        if (given := spec_of(key.without_padding(value).shape, value.dtype)) != expected:
            raise mistake(f"the variable {key.name} takes {expected}, but got {given}. Use to_numpy, or reshape it.")
        super().__setitem__(key, value)
