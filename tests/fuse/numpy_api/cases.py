"""Calls of NumPy's functions. Each is a line of code, over the arrays that it names."""
# ruff: noqa: E501

import re

import numpy as np

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.standard_normal(shape)


def _complex(*shape):
    return _normal(*shape) + 1j * _normal(*shape)


_special = np.array([0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan, 1e-310, 710.0])
ARRAYS = {
    "x": _normal(12), "y": _normal(12), "A": _normal(5, 12), "B": _normal(12, 7), "T": _normal(3, 4, 5),
    "Q": _normal(2, 6, 6), "V": _normal(4, 3), "long": _normal(1100), "e": np.zeros((0, 3)),
    "h": _normal(12).astype(np.float16), "f": _normal(5, 12).astype(np.float32),
    "n": _rng.integers(-100, 100, (5, 12)).astype(np.int8), "m": _normal(12) > 0, "M": _normal(5, 12) > 0,
    "i": np.array([3, -1, 0, 3, -3, 3]), "j": np.array([[0], [2], [-1]], np.int16),
    "u": np.array([2, 0, 2], np.uint8), "none": np.zeros(0, int), "t": np.sort(_normal(12)),
    "g": np.where(_normal(5, 12) > 0.7, np.nan, _normal(5, 12)) * [[1], [1], [np.nan], [1], [1]],
    "s": _special, "z": _complex(12), "w": _complex(12), "Z": _complex(12, 12),
    "c": _complex(5, 12).astype(np.complex64),
    "S": np.stack(np.meshgrid(_special, _special), -1).view(complex)[..., 0].copy(),
}  # fmt: skip


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


# These have NumPy's bits.
EXACT = _lines("""
    x[[1, 2, 0]], x[i], x[j], x[u], x[none], x[[]], h[i], m[i], z[i]
    A[i], A[:, i], A[j, i], A[u, 1], A[::-1, j], A[None, ..., i], (A * 2)[u][:, i] + 1, e[:, u]
    T[j, :, i], T[:, j, i], T[1, :, i], T[u, ..., u], T[u, None, u], T[..., u, 0], T[(0, 1), (2, 3)]
    np.prod(A[:, ()], axis=1), x[np.arange(12) % 3 == 0], A[:, [True, False] * 6], x[x.argmax(keepdims=True)], x[i[u]]
    Q[0, :, m[:6]] = Q[1][:, m[:6]].T; x[m] = y[m][::-1]; A[M] = np.arange(M.sum())
    x.take(i), A.take(j, 1), np.take(A, i * 99, mode="wrap"), np.take(x, i * 9, mode="clip"), np.take(x, 3)
    np.take_along_axis(A, A.argmax(1, keepdims=True), 1), np.take_along_axis(A[:1], j, 1)
    x[i] = y[:6]; A[u] = 7; f[j, i] = x[:6]; n[:, u] = n[:, :3]; z[i] = 2j
    x[i] += y[:6]; T[j, :, i] *= 2; A[1:, ::2][u, u] = x[:3]; y[none] = 1
    x[np.arange(12)[::-1]] = x; y[np.arange(12) % 4 == 1] = [1, 2, 3]; np.put_along_axis(A[:3], j, 5.0, 1)
    np.add.at(x, i, y[:6]); np.add.at(A, (j, i), 0.1); np.add.at(T, u, T[0]); np.add.at(z, i, w[:6])
    np.add.at(f, u, A[:3]); np.add.at(n, u, 100); np.add.at(h, i, h[:6]); np.add.at(m, i, True)
    np.maximum.at(x, i, y[:6]); np.subtract.at(y, i, y[6:]); np.multiply.at(A, u, 1.1); np.add.at(n, u, 0.6)
    np.add.at(x, (long * 3).astype(int) % 12, long); np.add.at(y, np.arange(12)[::-1], y); np.add.at(f, u, 0.1)
    n[M].sum(), x[m].max(), np.min(A[M]), n[M].mean(), (x[m] > 0).any(), A[:, m].max(), x[x > 9].sum()
    x.cumsum(), A.cumsum(0), np.cumsum(A), np.cumprod(A.T, 1), n.cumsum(1), m.cumsum(), h.cumsum(), z.cumsum()
    long.cumsum(), s[1:].cumsum(), e.cumsum(0), np.maximum.accumulate(g, 1), np.nancumsum(g, 1)
    np.cumulative_sum(A, axis=1, include_initial=True), np.cumulative_prod(x), n.cumsum(dtype=np.int8)
    x.argmax(), A.argmin(0), g.argmax(1), np.argmax(g), m.argmax(), n.argmin(keepdims=True), long.argmax()
    np.nanmax(g, 1), np.nanmin(g), np.nanargmax(g[:2], 1), np.nanmax(n), np.ptp(A, 0), np.nansum(n)
    np.isclose(x, x + 1e-6 * y), np.isclose(s, s[:, None], equal_nan=True), np.isclose(n, 3), np.isclose(z, w, 1)
    np.interp(long, t, x), np.interp(s, t, x, -1, 2), np.interp(t, t, x), np.interp(s, t[:1], x[:1])
    np.interp(0.1, t, x), np.interp(n, [0, 1, 1, 50], [1, np.inf, 3, 4]), np.interp(e, t, x)
    np.searchsorted(t, s), t.searchsorted(t, "right"), np.searchsorted(t[:0], x), np.searchsorted(t, 0.3)
    np.digitize(x, t), np.digitize(t, t[::-1]), np.digitize(t, t, True), np.digitize(t, t[::-1], True)
    np.histogram(long), np.histogram(long, 7, weights=long * 3), np.histogram(f, 30), np.histogram(n, 5)
    np.histogram(s, 4, (-2, 1.5)), np.histogram(long, t), np.histogram(x * 0, 3), np.histogram(e)
    np.histogram(f, 9, (-1, 1), weights=f), np.histogram(long, 5, density=True), np.histogram(x, 3, weights=n[0])
    np.polyval(x[:4], y), np.polyval([1, 2, 3], f), np.polyval(x[:3], 2.0), np.polyval(n[0, :3], n)
    np.column_stack([x, B]), np.dstack([A, A]), np.r_[x, 1, 0:3], np.r_[0.5, f[0]], np.c_[x, y], np.r_[n[0], 7]
    np.gradient(A, 0.5, edge_order=2), np.gradient(f, t, axis=1), np.gradient(x, t, edge_order=2)
    np.gradient(x, np.arange(12) * 3), np.gradient(n, 2, t), np.gradient(z)
    np.triu(A), np.tril(A, -1), np.triu(T, 2), np.tril(x), np.triu(M), np.triu(e), np.tril(Z, 1)
    np.diag(A), np.diag(x, 2), np.diag(n[0], -1), T.diagonal(-1, 2, 0), A.diagonal(99), np.trace(n, 1)
    np.fill_diagonal(A, 2.0); np.fill_diagonal(B, x[:3]); np.fill_diagonal(n, 2.5)
    np.cross(V, V[::-1]), np.cross(V.T, x[:3], axisa=0, axisc=0), np.cross(n[:, :3], n[0, 3:6]), np.outer(x, i)
    np.kron(V, A), np.kron(x, V), np.linalg.outer(x, y), np.unstack(V), np.matrix_transpose(T)
    n @ n.T, M @ M.T, np.dot(n[0], n[1]), e @ V.T, e.T @ e, np.dot(2.0, f), np.einsum("ij,kj", n, n)
    np.einsum("ij->ji", A), np.einsum("bii->bi", Q), np.einsum("i,j", x, y), np.einsum("ij->i", n)
    z + w, z - 1, -z, z.conj(), z.real, z.imag, x.imag, z == w, z != z, x + 2j, c + x, z.astype("c8"), z.astype(bool)
    z.real = x; w.imag[::2] += 1; Z[1:] = Z[:-1]; c[:, 0] = 3; z[m] = w[m] + 1
    np.where(m, z, 1), np.roll(z, 2), np.stack([z, w]), Z.T.reshape(-1), np.zeros(3, complex), np.full(2, 1j), z[3]
    np.isnan(S), np.isinf(S), np.isfinite(S), np.logical_not(S), np.pad(z, 1), np.diff(c), np.rint(z)
    np.nonzero(M), np.where(m), np.sort(g), x[x.argsort()], np.unique(n), np.unique(i, return_counts=True), np.median(A, 0)
    x.sort(); y[: m.sum()] = np.linspace(y.min(), y.max(), m.sum()); A[0, :4] = np.repeat(x[:3], u)
    np.bincount(u), np.bincount(abs(i), x[:6], 9), np.array_split(A, 5, 1), np.allclose(x, x), np.zeros(m.sum())
    np.convolve(n[0], n[1, :4], "same"), np.convolve(i[:2], n[0], "valid"), np.convolve(s, [2.0]), np.tan(np.array([1j, 2]))
    np.array([0x9E3779B97F4A7C15, 1], np.uint64) + u[0], np.array([[u[0], 2**63 + 1]], np.uint64), np.array([x[0], 0.1], "f4")
    np.rot90(A), np.rollaxis(T, 2), np.atleast_3d(x), np.resize(x, (5, 4)), np.vander(x, 3), np.fft.fftshift(A)
    np.isreal(z), np.unwrap(x * 3), np.union1d(f, 1), np.polynomial.polynomial.polyval(x, V), np.linalg.matrix_power(n[:, :5], 3)
    A.T.ravel("K"), A.flatten("F"), np.ravel(A.T, "A"), np.asfortranarray(T), np.array(x, ndmin=3), np.arange(1, 7, 2, "f4")
    np.put(x, i, y[:2]); np.putmask(A, M, y[:7]); n.put(i * 99, 3, mode="wrap")
    np.choose(u, [x[:3], 2, y[:3]]), np.correlate(n[0], n[1, :4], "same"), np.correlate(n[0, :4], n[1], "same")
    np.concat([x, y]), np.permute_dims(T, (1, 0, 2)), np.zeros_like(x, device="cpu"), np.reshape(A, -1, copy=True)
""")

# Other ways of passing arguments. They need no kernels of their own, so the reference alone runs them.
SPELLINGS = _lines("""
    np.add.reduce(n, 0, None, None, True), np.add.reduce(n, 1, "i2", None, False, 5, M), np.add.accumulate(n, 1, "i1")
    np.maximum.reduce(A, 1, None, None, True, 0.5), np.minimum.reduce(A, 0, None, None, False, 9, M), np.logical_or.reduce(M, 0, None)
    np.add.reduce(n, 0, None, y); np.divmod(x, 0.3, A[0])
    (p := x[m], np.negative(p, out=p)), (q := y[m], np.add(x[m], 1, q)), (r := x[m], np.multiply(r, y[m], r))
    p = x[m]; np.add(y[m], 1, out=p); p *= 2; x[m] = p
    k = np.where(A[:, 0] > 9); A[k, 0] *= -1; k = np.where(A[:, 1] > 0); A[k, 1] *= -1
    np.add(x[:3], 1, out=y[:3], where=[2, 0, 1]); np.copyto(A[0, :3], 7, where=[0, 2, 0]); x[0] = n[0, :2].sum(where=[2, 0])
    np.hstack([[x[0]], y]), np.column_stack([[x[0], x[1]], y[:2]]), np.flip([x, y]), np.expand_dims([x, y], 1), np.swapaxes([x, y], 0, 1)
    i[i > 0] ** i[i > 0], (2 ** i[i > 0]).sum(), np.power(2, i, out=i * 0, where=i >= 0), none[:, None] ** i, x[x > 9].sort()
    np.full(3, 0.5, like=x), np.zeros(2, like=x), np.eye(2, like=x) * x[0], np.asarray([1, 2], like=x), np.tri(2, like=x)
    np.einsum("ij,ij", n, n, out=np.zeros((), int)), np.einsum("i,i", m, m, out=np.zeros(())), np.ptp(n, 1, np.zeros(5))
    np.round(f, 2, A), np.mean(np.float32([1e8, 1, -1e8, 1]), out=np.zeros(())), np.std(i, dtype=int)
    np.concatenate([i * 2**58 + 1, x], out=np.zeros(18, int), casting="unsafe"), np.arange(3, dtype=object).size
    i[:2] = [x[0], 2**60 + 1]; np.put(i, [2, 3], [1.5, 2**60 + 1]); np.putmask(i, np.arange(6) > 3, [1.5, 2**60 + 1])
    p = np.float64(x); p += 1; p = np.float32(y); p += 1; p = np.asarray(A, copy=False); p += 1
    p = np.asarray([A.T, A.T]); p.reshape(-1)[0] = 7; x[0] = p[0, 0, 0]; p = np.dot(A.T, 2); p.ravel()[0] = 7; x[1] = p[0, 0]
    [p.strides for p in (np.einsum("ij,jk->ki", A, B), np.einsum("ij,ij->ij", A.T, A.T), np.vecdot(T.T, T.T), np.tile(A.T, 1))]
    [p.strides for p in (x[i.reshape(2, 3).T], A[i.reshape(2, 3).T], np.take_along_axis(A.T, (n % 5).T, 1), np.ones_like(A.T, None, "A", shape=(2, 3, 4)))]
    np.pad(x, 1, constant_values=(y[0], y[1])), np.diff(x, prepend=[y[0]]), np.kron([x[0], 2], y), np.histogram(x, [x.min(), 0, x.max()])
""")

# These have our own sums and functions, or NumPy's last bits depend on its processor.
CLOSE = _lines("""
    A @ B, x @ y, A @ x, x @ B, f @ f.T, f @ B, Q @ Q[0], T[:, None] @ A, long @ long, h @ h, (A + 1) @ (B * 2)
    np.dot(T, A), np.dot(A, x), A.dot(B), np.dot(V[:, :2], Q[:, :2]), np.inner(A, A), np.vdot(Z, Z.T)
    A[:] = A @ B @ B.T; x += B @ (x @ B); np.matmul(V.T, V, out=T[0, :3, :3]); Q @= Q
    np.tensordot(T, A, 1), np.tensordot(T, T, ([0, 2], [0, 2])), np.tensordot(A, A), np.tensordot(x, y, 0)
    np.einsum("ij,jk->ik", A, B), np.einsum("bij,bjk->bki", Q, Q), np.einsum("ij,ij->i", A, f), np.einsum("ii", Z)
    np.einsum("i,j,ij", x, y, Z), np.einsum("...j,j", T, A[:, 0]), np.einsum("ij,kj->", A, A[:1]), np.einsum("i,->", x, 2)
    np.einsum("ij,ij->j", A, A[:1]), np.einsum("b...,b...->...", T, T[:, :1]), np.vecdot(c, c), np.vecdot(B, B, axis=0)
    Z @ z, c @ c.T.conj(), Z @ B, z.sum(), c.mean(0), Z.var(1), z.std(), np.trace(Z)
    x[m].mean(), A[M].std(ddof=1), np.prod(x[m]), x[x > 9].mean(), A.mean(1, where=M), np.var(A, correction=1)
    np.nansum(g, 1), np.nanmean(g, 1), np.nanmean(g), np.nanstd(g, 0, ddof=2), np.nanvar(n), np.nanprod(g)
    np.linalg.norm(x), np.linalg.norm(T), np.linalg.norm(f, axis=1, keepdims=True), np.linalg.norm(n), np.linalg.norm(c)
    [np.linalg.norm(x, p) for p in (0, 1, 3, np.inf, -np.inf)], [np.linalg.norm(A, p) for p in ("fro", 1, -np.inf)]
    np.linalg.vector_norm(T, axis=(0, 2)), np.linalg.matrix_norm(T), np.linalg.norm(e), np.sinc(f), np.convolve(x, z), np.angle(z)
    np.average(A, 1, y**2), np.average(n, weights=M), np.trapezoid(A, t), np.trapezoid(f, dx=0.1, axis=0)
    np.cov(A), np.cov(B, rowvar=False, bias=True), np.cov(x, y), np.cov(x), np.cov(c), np.corrcoef(f)
    np.linalg.cholesky(Q @ Q.mT), np.linalg.cholesky(c @ c.T.conj(), upper=True), np.linalg.cholesky(e[:, :0])
    np.linalg.solve(Q, B[:6]), np.linalg.solve(Z[:4, :4], x[:4]), np.linalg.inv(f[:3, :3]), np.linalg.inv(n[:2, :2])
    z * w, z / w, 2.5 * z, c * 1j, x / z, abs(c), z**2, z**-3, z**0, z**0.5, z**w, 2**z, np.reciprocal(c)
    np.exp(z), np.log(z), np.sqrt(c), np.sin(z), np.cos(z), np.sinh(c), np.cosh(z), np.exp(1j * x)
    abs(S), np.exp(S), np.log(S), np.sqrt(S), S * 2, S / S.T, (0 * x + 0j) ** w
""")

# NumPy raises these errors, and the fused function changes nothing.
ERRORS = [
    (IndexError, line)
    for line in _lines("""
        x[i * 4]
        x[i - 10] = 1
        np.add.at(A, (u, i[:3] + 9), 1)
        x[[12]]
        x[y]
        A[i, u]
        x[u, u]
        A[m, u]
        e[u]
        x.take(i * 4)
        np.take_along_axis(A[:3], j * 9, 1)
    """)
] + [
    (ValueError, line)
    for line in _lines("""
        x[i] = y
        2**i
        i[:] = i**i
        (i[i < 2] ** i[i < 2]).sum()
        x[x > 9].max()
        A @ A
        x @ 2.0
        Q @ Q[[0, 1, 1]]
        np.tensordot(A, A, 1)
        np.einsum("ij,jk", A, A)
        np.einsum("i->j", x)
        np.einsum("ii", A)
        e.argmax()
        np.nanargmax(g, 1)
        np.histogram(s)
        np.histogram(x, x)
        np.gradient(x[:2], edge_order=2)
        np.linalg.cholesky(Q)
        np.linalg.inv(Q * 0)
        np.linalg.solve(A, x)
        np.bincount(i)
        np.asarray(x, "f4", copy=False)
        np.concatenate([x[:6], y[:6]], out=A)
        np.argmax(B, 1, out=np.zeros((2, 12), int))
        x.fill(y)
    """)
]
ERRORS += [(OverflowError, line) for line in ("u[:2] = [300, 1]", "np.fill_diagonal(n, 300)")]


def compiled(line):
    """Returns the line as a function, and its arguments."""
    names = [name for name in ARRAYS if re.search(rf'(?<![\w."]){name}(?![\w"])', line)]
    is_statement = re.search(r"; | [-+*@]?= ", line)
    scope = {"np": np, "__name__": __name__}
    exec(f"def case({', '.join(names)}): {'' if is_statement else 'return '}{line}", scope)
    return scope["case"], [ARRAYS[name] for name in names]
