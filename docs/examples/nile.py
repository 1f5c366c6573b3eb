"""Fit a local level to the Nile's flow, print the summary and plot the smoothed level."""

import dynax as dx

flow = dx.datasets.nile()
level = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1e3), R=dx.positive(1e4), P0=dx.diffuse())
fit = dx.fit(level, flow)
print(fit.summary())

ax = dx.plot.states(dx.smooth(fit.model, flow), flow, times=range(1871, 1971))
ax.set(xlabel="Year", ylabel="Flow, 10⁸ m³")
ax.set_title("The Nile at Aswan", loc="left")
ax.figure.savefig("nile.png", dpi=120)
print("Wrote nile.png")
