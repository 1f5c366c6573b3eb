"""Data that ship with dynax."""

from importlib.resources import files

import numpy as np
from jaxtyping import Float


def nile() -> Float[np.ndarray, "100"]:
    """The Nile's annual flow at Aswan from 1871 to 1970, in 1e8 cubic metres.

    From Cobb (1978), Biometrika 65(2), by way of `statsmodels.datasets`; public domain.
    """
    lines = files(__name__).joinpath("nile.csv").read_text().splitlines()
    return np.loadtxt(lines, delimiter=",", skiprows=1, usecols=1)
