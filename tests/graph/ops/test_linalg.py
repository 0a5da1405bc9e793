import itertools

import numpy as np

from support import op_cases
from support.op_cases import case, const
from support.op_families import BOTH, compared


@compared()
def test_diagonals(draw):
    x = draw.floats(2, 4, 5)
    for lower, upper in ((-1, 0), (0, -1), (1, 2)):
        yield case("MatrixBandPart", input=x, num_lower=np.int64(lower), num_upper=const(upper, np.int64))
    yield case("Diag", diagonal=draw.floats(2, 3))
    yield case("DiagPart", input=draw.floats(2, 3, 2, 3))
    yield case("MatrixDiag", diagonal=x)
    yield case("MatrixDiagPart", input=x)
    yield case("MatrixSetDiag", input=x, diagonal=draw.floats(2, 4))
    for k, rows, columns in ((0, -1, -1), (2, -1, -1), (-1, -1, 6), (3, 4, 5)):
        diagonal, padding = draw.floats(*x.diagonal(k, 1, 2).shape), draw.floats()
        yield case("MatrixDiagPartV2", input=x, k=const(k), padding_value=padding)
        yield case("MatrixSetDiagV2", input=x, diagonal=diagonal, k=const([k, k]))
        size = {"num_rows": const(rows), "num_cols": const(columns)}
        yield case("MatrixDiagV2", diagonal=diagonal, k=const(k), padding_value=padding, **size)


@compared(1e-5)
def test_solvers(draw):
    x, right = draw.floats(2, 4, 4) + 5 * np.eye(4, dtype=np.float32), draw.floats(2, 4, 3)
    for name in ("Cholesky", "MatrixDeterminant", "LogMatrixDeterminant"):
        yield case(name, input=x)
    for first, second in itertools.product(BOTH, BOTH):
        yield case("MatrixTriangularSolve", matrix=x, rhs=right, lower=first, adjoint=second)
        matrix, rows = (x[:, :3], right[:, :3]) if first else (x[..., :3], right)
        yield case("MatrixSolveLs", matrix=matrix, rhs=rows, l2_regularizer=np.float64(0.5), fast=second)
    for flag in BOTH:
        yield case("MatrixInverse", input=x, adjoint=flag)
        yield case("MatrixSolve", matrix=x, rhs=right, adjoint=flag)
        yield case("Qr", input=right, full_matrices=flag)


def up_to_signs(tf1, cases, tolerance, outputs):
    recorded = tf1.call("tf1_ops.run", cases)
    for (node, _, ours), (_, _, theirs) in zip(op_cases.run_recorded(recorded), recorded, strict=True):
        vectors = [
            each * np.sign(each[:, :1] * other[:, :1])
            for each, other in zip(ours[1:], theirs[1:], strict=True)
        ]
        op_cases.assert_same([ours[0], *vectors], theirs, tolerance, node.op)
    return recorded


@compared(2e-5, compare=up_to_signs)
def test_singular_vectors_and_eigenvectors(draw):
    for full in BOTH:
        yield case("Svd", input=draw.floats(2, 4, 3), full_matrices=full)
    yield case("SelfAdjointEigV2", input=draw.floats(2, 4, 4))


@compared(1e-5, outputs=1)
def test_singular_values_and_eigenvalues(draw):
    yield case("Svd", input=draw.floats(2, 3, 4), compute_uv=False)
    yield case("SelfAdjointEigV2", input=draw.floats(2, 4, 4), compute_v=False)


@compared()
def test_fourier_transforms(draw):
    for rank, suffix in enumerate(("", "2D", "3D"), 1):
        x, lengths = draw.floats(2, 3, 4, 7), [3, 4, 6][-rank:]
        yield case(f"FFT{suffix}", input=draw.complex(*x.shape))
        yield case(f"IFFT{suffix}", input=draw.complex(*x.shape))
        yield case(f"RFFT{suffix}", input=x, fft_length=const(lengths))
        spectrum = np.complex64(np.fft.rfftn(x, lengths, range(-rank, 0)))
        yield case(f"IRFFT{suffix}", input=spectrum, fft_length=const(lengths))
