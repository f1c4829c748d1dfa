"""A tensor's methods keep PyTorch's meaning, and what our kernels would bypass is refused."""

import numpy as np
import pytest

from bitforbit import Error, fuse

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SAME = [
    "x.std()", "x.var(1)", "x.var(False)", "x.std(dim=0, keepdim=True)", "x.var(2, correction=0)",
    "x.transpose(0, 1)", "x.sum(1, True)", "x.mean(dim=[0, 2])", "x.max()", "x.squeeze(0)",
    "x[:1].squeeze(0)", "x.permute(2, 0, 1)", "x * x.size(1)", "x.argmax(1)", "x.cumsum(1)", "x.flatten()",
    "x.unsqueeze(1)", "x.clone()", "x.view(-1)", "x * (x.dtype == torch.float64)",
    "x * isinstance(x + 1, torch.Tensor)", "x * (x.device.type == 'cpu')", "x + 1 if x.sum() > 0 else x",
    "x[x > 3]", "x * x.sum().item()",
]  # fmt: skip
REFUSED = ["x.max(1)", "x.repeat(2, 1, 1)", "x.sort()", "x.flatten(1)", "x.nonzero()", "torch.exp(x)"]


def tensor():
    return torch.arange(24.0, dtype=torch.float64).reshape(2, 3, 4)


@pytest.mark.parametrize("expression", SAME)
def test_a_method_means_what_it_does_in_pytorch(expression):
    function = eval(f"lambda x: {expression}", {"torch": torch})
    torch.testing.assert_close(fuse.jit(function)(tensor()), function(tensor()), rtol=1e-14, atol=0)


@pytest.mark.parametrize("expression", REFUSED)
def test_the_others_are_refused(expression):
    with pytest.raises(Error, match=r"NumPy's"):
        fuse.jit(eval(f"lambda x: {expression}", {"torch": torch}))(tensor())


def test_numpys_functions_keep_numpys_meaning():
    assert fuse.jit(lambda x: np.std(x))(tensor()).item() == pytest.approx(np.arange(24.0).std(), rel=1e-14)


def with_tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(x, x))


def under_autocast(function, x):
    with torch.autocast("cpu"):
        return function(x)


def with_fx(function, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda x: function(x))(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: x * 2 if x.sum() > 0 else x])
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda fast, x: torch.jit.trace(lambda x: fast(x), x), "torch.jit.trace"),
        (lambda fast, x: torch.func.vmap(fast)(x[None]), "transform"),
        (lambda fast, x: torch.func.grad(lambda x: fast(x).sum())(x), "transform|gradients"),
        (lambda fast, x: fast(x.requires_grad_()), "gradients"),
        (with_tangent, "tangent"),
        (with_fx, "transform"),
        (under_autocast, "autocast"),
    ],
)
def test_what_would_be_bypassed_is_refused_on_a_warm_call(function, use, message):
    (fast := fuse.jit(function))(tensor())
    with pytest.raises(Error, match=message):
        use(fast, tensor())


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_calls_it_as_it_is():
    fast = fuse.jit(lambda x: x * 2 + 1)
    compiled = torch.compile(lambda x: fast(x + 1) - 3, backend="eager")
    for scale in (1, 2):
        assert torch.equal(compiled(tensor() * scale), tensor() * scale * 2)


def test_numpys_own_python_takes_a_tensor_for_an_array():
    def function(x, c):
        return np.rollaxis(c, 1), np.polynomial.polynomial.polyval(x, c)

    x, c = np.arange(2.0), np.arange(4.0).reshape(2, 2)
    got = fuse.jit(function)(torch.tensor(x), torch.tensor(c))
    assert [each.tolist() for each in got] == [each.tolist() for each in function(x, c)]
