import numpy as np
import pytest
import scipy.special

import afield as af
from differential.agreement import assert_same, evaluate, lines

X = np.array([0.1, 0.35, 0.6, 0.9])
ARRAYS = {"x": X, "k": np.arange(1.0, 5.0), "m": np.array([[1e3, 0, -2], [3, -np.inf, 4]])}
# The operands of each function that takes more than `x`.
OPERANDS = {
    "k, x": """betaln binom boxcox boxcox1p chdtr chdtrc chdtri expn gammainc gammaincc gammainccinv
        gammaincinv huber inv_boxcox inv_boxcox1p kl_div pdtr pdtrc pdtri poch polygamma
        pseudo_huber rel_entr stdtr stdtrit xlog1py xlogy yn""",
    "k, 6, x": """bdtr bdtrc bdtri betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1
        lpmv nbdtr nbdtrc nbdtri radian""",
    "k, 2": "multigammaln",
}
OPERANDS_OF = {name: operands for operands, names in OPERANDS.items() for name in names.split()}
PUBLIC = [
    name
    for name, value in vars(af.special).items()
    if getattr(value, "__module__", "") == "afield.special" and not name.startswith("_")
]
# SciPy does not look for these two in the namespace of their operand.
NOT_DISPATCHED = ("erfcinv", "log_expit")
CALLS = [f"{name}({OPERANDS_OF.get(name, 'x')})" for name in PUBLIC] + lines("""
    zeta(k + 1, x); erf(x + 1j); gamma(xp.astype(x, xp.float32)); gammaln(xp.arange(4))
    rel_entr(2, xp.astype(x, xp.float32)); logsumexp(m, axis=1, keepdims=True); softmax(m, axis=0)
    log_softmax(m, axis=1); logit(k)
""")


@pytest.mark.parametrize("call", CALLS)
def test_the_result_is_scipys_and_nothing_is_downloaded(ctx, call):
    expected = evaluate(f"special.{call}", np, ARRAYS, special=scipy.special)
    for module in [af.special] if call.startswith(NOT_DISPATCHED) else [af.special, scipy.special]:
        with af.forbid_downloads():
            assert_same(evaluate(f"special.{call}", af, ARRAYS, special=module), expected)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("erf(x, x)", TypeError),
        ("expit(x + 1j)", TypeError),
        ("xlogy(x, m)", ValueError),
        ("softmax(x, axis=1)", np.exceptions.AxisError),
        ("multigammaln(x, 3)", ValueError),
    ],
)
def test_bad_operands_are_refused_at_the_call(ctx, call, error):
    with pytest.raises(error):
        evaluate(f"xp.special.{call}", af, ARRAYS)


def test_a_worker_without_scipy_says_what_to_install_and_goes_on(daemons, tmp_path):
    (tmp_path / "scipy.py").write_text("raise ModuleNotFoundError(\"No module named 'scipy'\")")
    daemons.connect(daemons.up(env={"PYTHONPATH": str(tmp_path)}).address)
    x = af.asarray(X)
    with pytest.raises(ImportError, match=r"erf needs SciPy on the worker.*afield\[special\]"):
        af.special.erf(x).numpy()
    assert_same(af.exp(x), np.exp(X))
