"""What a user's model may say, and the errors that it gets."""

import math
import pickle
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
from support.circuits import circuit, random_circuit
from support.neuron_models import Izhikevich

from bitforbit import Error, brain
from bitforbit.studies.brain.bench.own_model import OwnMalecns

GAIN, TABLE = 2.0, {"gain": 2.0}
DEVICES = [
    "reference",
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@dataclass(frozen=True)
class Plain(brain.NeuronModel):
    k: float = 0.5

    def initial_state(self):
        return {"v": self.k, "u": 0}

    def update(self, s, inputs, dt):
        return {"v": s.v, "u": s.u}

    def threshold(self, s):
        return s.v > 100

    def reset(self, s):
        return {}


def changed(**members):
    return dataclass(frozen=True)(type("Changed", (Plain,), members))


def run(model, stimuli=(), duration_ms=0.1, cells=1, device="reference", **options):
    return brain.simulate(circuit([1] * cells), stimuli, duration_ms, model=model, device=device, **options)


def scaled(x):
    return GAIN * x


def branching(self, s, inputs, dt):
    if s.v > 0:
        return {"v": 0, "u": 0}
    return {"v": 1, "u": 0}


@pytest.mark.parametrize(
    ("members", "cause", "line"),
    [
        ({"update": branching}, "branches on its state", "if s.v > 0:"),
        ({"threshold": lambda self, s: 0 < s.v < 1}, "branches on its state", "0 < s.v < 1"),
        ({"reset": lambda self, s: {"v": max(s.v, 0)}}, "np.maximum", "max(s.v, 0)"),
        ({"reset": lambda self, s: {"v": math.exp(s.v)}}, "np.exp for math.exp", "math.exp(s.v)"),
        ({"reset": lambda self, s: {"v": math.exp(self.k)}}, "np.exp for math.exp", "math.exp(self.k)"),
        ({"reset": lambda self, s: {"v": np.mean(s.v)}}, "np.mean cannot be used", "np.mean"),
        ({"reset": lambda self, s: {"v": s.v * np.ones(3)}}, "must be fields", "np.ones(3)"),
        ({"reset": lambda self, s: {"v": s.w}}, "no 'w' among v, u", "s.w"),
        ({"reset": lambda self, s: {"V": 0}}, "returns 'V', but initial_state names only v, u", '{"V": 0}'),
        ({"reset": lambda self, s: setattr(s, "v", 0)}, "assigns to v", "setattr"),
        ({"reset": lambda self, s: None}, "returns no dict", "None"),
        ({"update": lambda self, s, inputs, dt: {"v": s.v}}, "does not return 'u'", '{"v": s.v}'),
        ({"threshold": lambda self, s: s.v - 30}, "returns no comparison", "s.v - 30"),
        ({"threshold": lambda self, s: s.v > 1 & s.u}, "in brackets", "1 & s.u"),
        (
            {
                "initial_state": lambda self: {"v": 0, "u": 0, "step": 0},
                "update": lambda self, s, *_: vars(s),
            },
            "taken",
            "",
        ),
        ({"reset": lambda self, s: {"v": GAIN}}, "reads GAIN, which can change", "GAIN"),
        ({"reset": lambda self, s: {"v": TABLE["gain"]}}, "reads TABLE", "TABLE"),
        ({"reset": lambda self, s: {"v": scaled(s.v)}}, "reads GAIN", "return GAIN * x"),
        ({"reset": lambda self, s: {"v": self.seen[0]}, "seen": [1]}, "reads seen", "self.seen[0]"),
        ({"reset": lambda self, s: {"v": s.v + random.random()}}, "use inputs.noise", "random.random()"),
        ({"reset": lambda self, s: {"v": s.v * (1 / (self.k - 0.5))}}, "give inf", "self.k - 0.5"),
    ],
)
def test_a_mistake_is_reported_with_its_line(members, cause, line):
    with pytest.raises(Error, match=re.escape(cause)) as caught:
        run(changed(**members)())
    file, _, quoted = str(caught.value).splitlines()[-1].partition(", line ")
    assert file.strip() == __file__ and line in quoted


def test_a_class_that_would_be_misread_is_refused():
    for model, message in [
        (type("Bare", (Plain,), {}), "not a frozen dataclass"),
        (changed(k=3), "keeps the inherited default"),
        (changed(refractory_ms=2), "which variables are held"),
        (changed(refractory_ms=2, held=("w",)), "Name some of its variables"),
        (dataclass(frozen=True)(type("Empty", (brain.NeuronModel,), {})), "has no method initial_state"),
        (changed(dt=0.01), "sets dt, which nothing reads. Call it dt_ms"),
        (changed(delay=5), "Call it delay_ms"),
        (changed(t_ref=2, __annotations__={"t_ref": float}), "Call it refractory_ms"),
        (Plain(k=[1, 2]), "2 values, and the connectome has 1 cells"),
        (object(), "There is no model"),
    ]:
        with pytest.raises(Error, match=message):
            run(model)
    assert run(changed(t_ref=2, reset=lambda self, s: {"u": self.t_ref})).n_spikes == 0
    with pytest.raises(Error, match=r"ignores inputs\.current"):
        run(Plain(), brain.Current([0], 1))
    with pytest.raises(Error, match="no variable 'g' to trace"):
        run(Plain(), traces=[0], trace_variables="g")


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.exp(x) + np.tanh(x) * np.log1p(x * x) - np.sqrt(abs(x)),
        lambda x: x**2 - x**3 + 2**x + (x * x + 1) ** -0.5,
        lambda x: np.float64(2) * x - np.float32(0.5) / (3 + x) + np.array(1.0) * -x,
        lambda x: x % 0.5 + x % -1.5 + 7 % (x + 3) + np.heaviside(x, 0.5) + np.round(2 * x),
        lambda x: np.clip(x, -0.5, 1) + np.maximum(x, 0) + np.minimum(1, x) + np.sign(x),
        lambda x: np.where((x > 0) & ~(x >= 1.5) | (x == -1), x, 7) + (x != 2) * 3.0 + np.where(x < 0, 1, 2),
    ],
)
@pytest.mark.parametrize("of_state", [False, True])
def test_formulas_mean_what_they_do_in_numpy(formula, of_state):
    def of_v(self, s, inputs, dt):
        return {"v": s.v, "u": formula(s.v)}

    def of_k(self, s, inputs, dt):
        return {"v": s.v, "u": formula(self.k)}

    x = np.array([-1, -0.25, 0, 0.75, 2])
    state = run(changed(update=of_v if of_state else of_k)(x), cells=5, final_state=True).final_state
    np.testing.assert_allclose(state["u"], formula(x), rtol=1e-6 if of_state else 6e-8)


@pytest.mark.parametrize(
    "split",
    [
        lambda x, v: np.maximum(x, 0),
        lambda x, v: np.where(0.5 * x > 0, x, 4 * x),
        lambda x, v: (x + abs(x)) / 2,
        lambda x, v: np.clip(-x * (v - 1), 0, None),
        lambda x, v: x * x,
    ],
)
def test_a_net_input_is_split_by_sign_only_if_the_model_accepts_that_signs_cancel(split):
    def update(self, s, inputs, dt):
        return {"v": s.v, "u": s.u + split(inputs.synapses, s.v)}

    with pytest.raises(Error, match="have cancelled"):
        run(changed(update=update))
    cns, model = circuit([1, -1, 1], [(0, 2, 5), (1, 2, 3)]), changed(update=update, signs_may_cancel=True)
    both = brain.simulate(
        cns, brain.Events([0, 1], [0, 0]), 2, model=model, device="reference", final_state=True
    )
    assert both.final_state["u"][2] == split(5 - 3, 0.5)


def test_a_model_may_do_anything_with_input_that_it_has_added_up():
    def update(self, s, inputs, dt):
        arriving = np.where(s.v < 1, inputs.synapses * (2 - s.v), 0)
        return {"v": np.tanh(np.maximum(s.v + arriving, -1)), "u": self.k * inputs.synapses}

    assert run(changed(update=update)).n_spikes == 0


def test_a_model_may_branch_on_a_parameter_that_all_cells_share():
    model = changed(update=lambda self, s, inputs, dt: {"v": s.v, "u": 1 if self.k > 1 else 2})
    assert [run(model(k), final_state=True).final_state["u"][0] for k in (0, 5)] == [2, 1]
    with pytest.raises(Error, match="a parameter that differs between cells"):
        run(model([5]))


def test_any_models_step_and_delay_can_be_changed():
    request = run(
        model := changed(update=lambda self, s, inputs, dt: {"v": dt, "u": 0})(), parameters={"dt_ms": 0.05}
    ).request
    assert (request.steps, request.parameters.delay_steps, model.dt_ms) == (2, 36, 0.1)
    assert brain.simulate(
        circuit([1]), **request.arguments | {"final_state": True}, device="reference"
    ).final_state["v_mv"][0] == np.float32(0.05)


def test_a_new_value_needs_no_new_kernel():
    one, other = (
        brain.Request.checked((), 1, Izhikevich(d=d, a=a)).neuron for d, a in ((2, 0.1), (8.5, 0.02))
    )
    assert one.model(has_current=False) is other.model(has_current=False)


@pytest.mark.parametrize("device", DEVICES)
def test_the_equations_of_malecns_give_its_bits(device):
    cns = random_circuit(2, 600, degree=6, heaviest=150)
    own, built_in = (
        brain.simulate(cns, brain.Poisson(cns.ids[:5], 300), 40, model=model, final_state=True, device=device)
        for model in (OwnMalecns(), "malecns")
    )
    assert own.digests == built_in.digests and own.kept_cells == built_in.kept_cells and own.n_active > 20


@dataclass(frozen=True)
class Runaway(brain.NeuronModel):
    """v grows ten orders of magnitude a step. Only a spike stops it, and only if it is positive."""

    refractory_ms: float = 2.0
    held = ("v",)

    def initial_state(self):
        return {"v": 0}

    def update(self, s, inputs, dt):
        return {"v": 1e10 * s.v + inputs.current}

    def threshold(self, s):
        return s.v > 5

    def reset(self, s):
        return {"v": 0}


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_that_is_not_finite_stops_the_run_and_names_cell_and_step(device):
    # Cells that spike would overflow if they were not reset. Cell 37 does, before an event resets it.
    harmless = brain.Current(range(30), 1)
    assert run(Runaway(), harmless, 10, 50, device).n_spikes == 30 * 5
    stimuli = [harmless, brain.Current([37, 45], -1, 4), brain.Events([37, 45], [46, 46])]
    message = r"cell 37 became infinite or NaN on step 44 \(4\.4 ms\) of trial 0"
    with pytest.raises(Error, match=message):
        run(Runaway(), stimuli, 10, 50, device, trials=2)
    if device != "reference":
        loop = brain.Simulation(circuit([1] * 50), injected=[45, 37], model=Runaway(), device=device)
        loop.step(40)
        for call in (lambda: loop.step(30, mv=-1), loop.step, loop.checkpoint):
            with pytest.raises(Error, match=message):
                call()


def test_a_request_travels_without_the_users_class():
    request = run(changed()(k=7)).request
    arguments = pickle.loads(pickle.dumps(request)).arguments | {"final_state": True}
    assert brain.simulate(circuit([1]), **arguments, device="reference").final_state["v_mv"][0] == 7


def test_a_class_that_changes_between_runs_is_traced_anew():
    @dataclass(frozen=True)
    class Drifting(Plain):
        drift = 1.0

        def update(self, s, inputs, dt):
            return {"v": s.v + self.drift, "u": s.u}

    def last_v(**fields):
        run = brain.simulate(
            circuit([1]), [], 1, model=Drifting(**fields), device="reference", final_state=True
        )
        return run.final_state["v_mv"].item()

    assert [last_v(), last_v(), last_v(k=1.5)] == [10.5, 10.5, 11.5]
    Drifting.drift = 2.0
    assert last_v(k=1.5) == 21.5
