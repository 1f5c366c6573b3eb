"""Train stacks on two tests of memory: `python -m benchmarks.memory_tasks [REGEX]`.

Each task hides symbols among other tokens, and asks for them in order at its last steps.
A lone symbol is asked for at every step in training, and still scored only at the last.
Accuracy is on fresh sequences. The control scores the same answers against the symbols of
another sequence.
"""

import re
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from dynax.nn import S4D, Mamba, Stack

SYMBOLS, HELD_OUT = 8, 2000
DELAY, CONTEXT, COPIED = 1000, 64, 4


def _recall(key: PRNGKeyArray, symbols: Array) -> Array:
    """One symbol, then `DELAY` random tokens of another alphabet."""
    distractors = jax.random.randint(key, (DELAY,), SYMBOLS, 2 * SYMBOLS)
    return jax.nn.one_hot(jnp.concatenate([symbols, distractors]), 2 * SYMBOLS)


def _selective_copying(key: PRNGKeyArray, symbols: Array) -> Array:
    """Symbols at random places among `CONTEXT` blanks, then a prompt for each."""
    blank, prompt = SYMBOLS, SYMBOLS + 1
    places = jnp.sort(jax.random.choice(key, CONTEXT, symbols.shape, replace=False))
    tokens = jnp.full(CONTEXT + len(symbols), prompt).at[:CONTEXT].set(blank)
    return jax.nn.one_hot(tokens.at[places].set(symbols), SYMBOLS + 2)


class Study(NamedTuple):
    """A task that `hide`s `count` symbols, and the stack and training that it gets."""

    name: str
    hide: Callable[[PRNGKeyArray, Array], Array]
    count: int
    layer: type
    features: int
    state_size: int
    batch: int
    updates: int

    def draw(self, key: PRNGKeyArray, size: int) -> tuple[Array, Array]:
        """Sequences, and the symbols hidden in each."""
        keys = jax.random.split(key, size + 1)
        symbols = jax.random.randint(keys[0], (size, self.count), 0, SYMBOLS)
        return jax.vmap(self.hide)(keys[1:], symbols), symbols


STUDIES = [
    Study(f"Recall after {DELAY:,} steps", _recall, 1, S4D, 16, 16, 16, 1500),
    Study(f"Copy {COPIED} of {CONTEXT}", _selective_copying, COPIED, Mamba, 32, 8, 16, 3000),
    Study(f"Copy {COPIED} of {CONTEXT}", _selective_copying, COPIED, S4D, 32, 8, 16, 3000),
]


def _train(study: Study, key: PRNGKeyArray) -> Stack:
    keys = jax.random.split(key, study.updates + 1)
    inputs = study.draw(key, 1)[0].shape[-1]
    sizes = {"features": study.features, "state_size": study.state_size}
    model = Stack(study.layer, inputs, SYMBOLS, key=keys[0], **sizes)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, study.updates // 20, study.updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    def loss(model: Stack, u: Array, symbols: Array) -> Array:
        logits = jax.vmap(model)(u)
        if study.count > 1:
            logits = logits[:, -study.count :]
        symbols = jnp.broadcast_to(symbols, logits.shape[:2])
        return optax.softmax_cross_entropy_with_integer_labels(logits, symbols).mean()

    def update(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, None]:
        model, state = carry
        changes, state = optimizer.update(
            jax.grad(loss)(model, *study.draw(key, study.batch)), state
        )
        return (optax.apply_updates(model, changes), state), None

    return jax.lax.scan(update, (model, optimizer.init(model)), keys[1:])[0][0]


def _row(study: Study) -> list[str]:
    train_key, test_key = jax.random.split(jax.random.key(0))
    start = time.process_time()
    model = jax.block_until_ready(_train(study, train_key))
    seconds = time.process_time() - start
    u, symbols = study.draw(test_key, HELD_OUT)
    answers = jax.lax.map(model, u, batch_size=50)[:, -study.count :].argmax(-1)
    right, control = answers == symbols, answers == jnp.roll(symbols, 1, axis=0)
    shares = right.mean(), right.all(axis=1).mean(), control.mean()
    cells = [study.name, study.layer.__name__, f"{study.updates:,}", f"{seconds:.0f}"]
    return cells + [f"{share:.1%}" for share in shares]


def main() -> None:
    """Run the studies whose task or layer matches, and print a Markdown table."""
    pattern = re.compile(sys.argv[1] if sys.argv[1:] else "")
    heads = ["Task", "Layer", "Updates", "CPU seconds", "Symbols right", "Sequences right"]
    print("|", " | ".join(heads), f"| Control (chance is {1 / SYMBOLS:.1%}) |\n" + "|---" * 7 + "|")
    for study in STUDIES:
        if pattern.search(f"{study.name} {study.layer.__name__}"):
            print("|", " | ".join(_row(study)), "|", flush=True)


if __name__ == "__main__":
    main()
