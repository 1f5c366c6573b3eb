"""Fit a local level to the Nile's flow, print the summary and plot the smoothed level."""

import numpy as np
from matplotlib.figure import Figure

import dynax as dx

flow = dx.datasets.nile()
level = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1e3), R=dx.positive(1e4), P0=dx.diffuse())
fit = dx.fit(level, flow)
print(fit.summary())

post = dx.smooth(fit.model, flow)
lower, upper = post.interval(0.95)
years = 1871 + np.arange(len(flow))

figure = Figure(figsize=(8, 4), layout="constrained")
axes = figure.add_subplot(title="The Nile at Aswan", xlabel="Year", ylabel="Flow, 1e8 m³")
axes.plot(years, flow, ".", color="0.3", label="Observed")
axes.plot(years, post.mean[:, 0], label="Smoothed level")
axes.fill_between(years, lower[:, 0], upper[:, 0], alpha=0.25, label="95% interval")
axes.legend()
figure.savefig("nile.png", dpi=120)
print("Wrote nile.png")
