"""The public `init`, `predict` and `update`, and the passes that any method inherits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynax as dx
from tests.oracles import STEPWISE, as_model, assert_close, random_problem, scalar_model


@pytest.mark.parametrize(("varying", "diffuse"), [((), ()), (STEPWISE, (0, 1, 2))])
def test_a_loop_over_the_steps_equals_filter(varying, diffuse):
    arrays, y = random_problem(0, 3, 2, 8, varying=varying, missing=0.2)
    model = as_model(arrays | {"B": np.ones((3, 1)), "D": np.ones((2, 1))}, varying, diffuse)
    u, method = np.linspace(0, 1, 8), dx.Kalman()
    post = dx.filter(model, y, inputs=u)
    state, total = method.init(model), 0.0
    for t in range(len(y)):
        if t > 0:
            state = method.predict(model, state, u[t])
        state, log_density = method.update(model, state, y[t], u[t])
        total += log_density
        assert_close(
            (state.mean, state.cov, state.std), (post.mean[t], post.cov[t], post.std[t]), 1e-12
        )
    assert_close(total, post.log_likelihood, 1e-12)


def test_the_steps_compose_under_scan_and_grad():
    y, method = jnp.array([1.0, jnp.nan, 3.0]), dx.Kalman()

    def log_likelihood(R):
        model = scalar_model(R=R)

        def step(state, y):
            state, log_density = method.update(model, state, y)
            return method.predict(model, state), log_density

        return jax.lax.scan(step, method.init(model), y)[1].sum()

    assert_close(jax.value_and_grad(log_likelihood)(1.0), (-3.95368928, -0.16327), 1e-5)


class StepsOnly(dx.Method):
    """A user's method, which defines no pass of its own."""

    def init(self, model):
        return dx.Kalman().init(model)

    def predict(self, model, state, u=None):
        return dx.Kalman().predict(model, state, u)

    def update(self, model, state, y, u=None):
        return dx.Kalman().update(model, state, y, u)

    def observe(self, model, state, u=None):
        return dx.Kalman().observe(model, state, u)


@pytest.mark.slow
def test_a_method_made_of_steps_runs_under_the_verbs():
    model, y, u = scalar_model(B=2.0, D=0.5), np.array([1.0, np.nan, 3.0]), np.arange(5.0)
    for verb, options in [
        (dx.log_likelihood, {"inputs": u[:3]}),
        (dx.filter, {"inputs": u[:3]}),
        (dx.forecast, {"inputs": u, "steps": 2}),
    ]:
        assert_close(verb(model, y, method=StepsOnly(), **options), verb(model, y, **options))
    with pytest.raises(dx.InputError, match="StepsOnly does not offer smooth"):
        dx.smooth(model, y, inputs=u[:3], method=StepsOnly())


def test_steps_name_their_failures():
    method, model = dx.Kalman(), scalar_model(R=dx.per_step([1.0, 2.0]))
    second = method.predict(model, method.init(model))
    with pytest.raises(dx.InputError, match="y at step 1 is infinite"):
        method.update(model, second, np.inf)
    with pytest.raises(dx.InputError, match="R has no per_step entry for step 2"):
        method.predict(model, second)
    past_the_end = jax.jit(method.predict)(model, second)
    assert np.isnan(jax.jit(method.update)(model, past_the_end, 1.0)[1])
