"""One model under one method and verb, with each feature."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dynax as dx
from dynax.inference.randomised import with_key
from tests.together.answers import Question, R, U, Y, maximum, mean_log_likelihood
from tests.together.cases import DRAWS, FITS, KEY, METHODS, MODELS, SAMPLED, trained

START = 20.0
"""The variance from which fits start. It costs far more likelihood than any tolerance."""


def as_given(y, u):
    return y, u


def as_lists(y, u):
    return [None if np.isnan(value) else value for value in y], None if u is None else u.tolist()


def as_pandas(y, u):
    index = pd.period_range("2020", periods=len(U), freq="M")
    u = None if u is None else pd.DataFrame(u, index[: len(u)])
    return pd.Series(y, index[: len(y)]).astype("Float64"), u


def last_column(values, steps):
    values = values.to_numpy() if isinstance(values, pd.DataFrame | pd.Series) else values
    return values.reshape(steps, -1)[:, -1]


class Cell:
    """Each feature gives what dynax found, and what it should have found."""

    def __init__(self, model, method, verb, folder=None):
        self.model, self.verb, self.folder = MODELS[model], verb, folder
        self.method, self.tolerance, self.search = METHODS[method]
        self.is_trained = method == "Amortised" and verb not in FITS
        self.method = trained() if self.is_trained else self.method
        # Y itself is so quiet that some models would want no noise.
        self.question = Question(self.model.kind, method == "Variational", 1 + (verb in FITS))
        self.lengths = (5, 4) if verb.startswith("fit_each") else (5,)
        if verb == "sample_posterior":
            self.tolerance = max(self.tolerance, SAMPLED)

    def questions(self, r=R):
        return tuple(self.question._replace(steps=steps, r=r) for steps in self.lengths)

    def build(self, r=R):
        return self.model.learned_from(r * START / R) if self.verb in FITS else self.model.at(r)

    def rows(self, first, steps, ahead=0):
        u = U[first : steps + ahead, None] if self.question.effects.any() else None
        return self.question.scale * Y[first:steps], u

    def call(self, model, form, options):
        ahead = self.verb == "forecast"
        each = [form(*self.rows(self.question.first, steps, ahead)) for steps in self.lengths]
        (y, u), verb = each[0], self.verb.removesuffix(" by EM")
        if len(each) > 1:
            y, u = [y for y, _ in each], None if u is None else [u for _, u in each]
            y, u = (y, u) if verb == "fit_each" else (dx.Sequences(y, u), None)
        options = options | {"inference" if self.verb in FITS else "method": self.method}
        options |= {} if verb == "viterbi" else {"key": KEY}
        options |= {
            "forecast": {"steps": 1},
            "sample_posterior": {"num_samples": DRAWS},
            **dict.fromkeys(["fit", "fit_each"], self.search),
        }.get(self.verb, {})
        options |= {"method": dx.EM(), "tolerance": 1e-9} if verb != self.verb else {}
        return getattr(dx, "smooth" if verb == "lower_bound" else verb)(
            model, y, inputs=u, **options
        )

    def shares(self):
        """The questions of each fit."""
        questions = self.questions()
        return [(one,) for one in questions] if "each" in self.verb else [questions]

    def reached(self, fit):
        """The likelihood that each fit reports, and the true one at its parameter."""
        (parameter,), shares = fit.params.values(), self.shares()
        variances = np.atleast_1d(self.model.variance(np.float64(parameter)))
        true = [mean_log_likelihood(*pair) for pair in zip(shares, variances, strict=True)]
        return [fit.lower_bound / len(shares[0]), true]

    def hidden(self, result):
        """The probability of regime 1, or the state's mean, as the answers have it."""
        if self.verb == "viterbi":
            return result
        if self.verb == "sample_posterior":
            return result.mean(0)
        return (
            result.probs if hasattr(result, "probs") and not hasattr(result, "cov") else result.mean
        )

    def found(self, model=None, form=as_given, **options):
        result = self.call(self.build() if model is None else model, form, options)
        if self.verb in FITS:
            return self.reached(result)
        if self.verb in ("log_likelihood", "lower_bound"):
            return [getattr(result, "lower_bound", result) / len(self.lengths)]
        if self.verb == "forecast":
            return [last_column(result.mean, len(self.lengths))]
        result = getattr(result, "x", result) if self.verb == "sample_posterior" else result
        each = result if len(self.lengths) > 1 else [result]
        counts = [steps - self.question.first for steps in self.lengths]
        return [last_column(self.hidden(each[i]), count) for i, count in enumerate(counts)]

    def expected(self, r=R):
        if self.verb in FITS:
            return 2 * [maximum(share) for share in self.shares()]
        if self.verb in ("log_likelihood", "lower_bound"):
            return [mean_log_likelihood(self.questions(), r)]
        return [getattr(question, self.verb)() for question in self.questions(r)]

    def lists(self):
        return self.found(form=as_lists), self.expected()

    def pandas(self):
        return self.found(form=as_pandas), self.expected()

    def saved(self):
        dx.save(self.build(), self.folder / "model")
        if self.is_trained:
            dx.save(self.method, self.folder / "method")
            self.method = dx.load(self.folder / "method")
        return self.found(dx.load(self.folder / "model", like=self.build(2.0))), self.expected()

    def float32(self):
        # Sweeps end when rounding hides the bound's gain, which is the square of the error.
        self.tolerance = max(self.tolerance, 1e-3 if self.question.is_mean_field else 1e-4)
        return self.found(form=lambda y, u: (np.float32(y), u)), self.expected()

    def sequences(self, **options):
        self.lengths = 5, 4
        return self.found(**options), self.expected()

    def mesh(self):
        return self.sequences(mesh=jax.make_mesh((len(jax.devices()),), ("series",)))

    def resume(self):
        live = dx.Online(self.model.at(R), method=with_key(self.method, jax.random.key(1)))
        live.extend(*self.rows(0, 1))
        self.method = dx.resume(live.state, self.method)
        self.question = self.question._replace(first=1)
        return self.found(), self.expected()

    def traced(self, r):
        return self.found(self.build(r), lambda y, u: (jnp.asarray(y), u))[0]

    def vmap(self):
        # A network suits only the variance that it was trained for.
        variances = [R, R if self.is_trained else 2.0]
        with jax.enable_x64(True):
            found = np.asarray(jax.jit(jax.vmap(self.traced))(jnp.array(variances)))
        return found, [np.reshape(self.expected(r), -1) for r in variances]

    def grad(self, traced=None):
        with jax.enable_x64(True):
            slope = float(jax.jit(jax.grad(lambda r: (traced or self.traced)(r).sum()))(R))
        if self.question.is_mean_field and self.verb != "lower_bound":
            return [slope], [np.nan]  # Only the bound has a derivative.
        above, below = (np.sum(self.expected(R + step)) for step in (1e-5, -1e-5))
        return [slope], [(above - below) / 2e-5]

    def grad_of_vmap(self):
        return self.grad(lambda r: jax.vmap(self.traced)(jnp.array([r, 2 * r]))[0])

    def check(self, feature):
        found, expected = map(np.hstack, getattr(self, feature)())
        np.testing.assert_allclose(found, expected, rtol=0, atol=self.tolerance)
