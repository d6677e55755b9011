"""The lowest eigenvectors of one large connected graph's Laplacian L = I − S.

Lanczos methods such as ARPACK follow one vector, so they can miss copies of a repeated eigenvalue,
and they stall on long thin graphs. Here a block of vectors is sharpened until it has converged:
by solving with a sparse factor of L where that stays small (chains, rings, trees, strips), and
otherwise by Chebyshev polynomials of L (Zhou and Saad 2007), which need only products.
"""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.nn.functional import pad

from edgewise.graph import Adjacency
from edgewise.jit import kernel
from edgewise.nn.structural import arrays
from edgewise.ops.numba import recurrence
from edgewise.ops.numba.launch import count_spans
from edgewise.ops.numba.recurrence import COLUMNS

TOLERANCE, FLOOR = 1e-7, 1e-12
"""A vector v has converged when ‖Lv − λv‖ is at most TOLERANCE · λ, or FLOOR."""
MAX_WORK = 3 * 10**11
"""Multiplications spent on one component."""
WHOLE_SPAN_NODES, WHOLE_SPAN_WORK = 1500, 2
"""Up to this size, a block that spans everything takes over once the rounds would cost this many
times nodes³. Where weights differ by many orders of magnitude, they could go on for minutes."""
FACTOR_ENTRIES_PER_NODE = 24
MAX_GROWTH = 12
"""A round favours no vector over another by more than e to this power, or rounding loses one."""
SHARED_WORK = 400_000
"""Entries in a product that threads share. They read one another's rows, and at 140,000 entries
two took half as long again as one."""
MAX_CONDITION = 1e3
"""Of a Gram matrix whose Cholesky factor leaves vectors orthonormal to about 1e-13."""
SINGLE_PRECISION_CUT = 1e-5
"""Lower eigenvalues lie too close together for float32 to tell them apart."""


@torch.autocast("cpu", enabled=False)
def lowest(matrix: csr_array, null: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` lowest eigenvalues of I − `matrix` and their vectors, leaving out `null`."""
    nodes, product = len(null), _Product(matrix)
    # Spare vectors widen the gap that sets the rate. A block that spans everything needs no rounds.
    width = -(-(count + count // 4 + 4) // COLUMNS) * COLUMNS
    width = width if 4 * width < nodes else nodes - 1
    fill = min(FACTOR_ENTRIES_PER_NODE, int(nodes**0.5 / 2))  # a square mesh is never thin
    thin = _factor_fits(*arrays.kernel_rows(matrix)[:2], fill * nodes)
    sharpen = _Inverse(matrix) if thin else _Polynomial(product)
    first = torch.from_numpy(null[:, None]).clone()
    block = _random_block(nodes, width)
    floor = max(FLOOR, np.finfo(float).eps * np.diff(matrix.indptr).max())  # hubs round more
    work = 0.0
    while True:
        values, block, errors = _best_in_span(product, first, block)
        residuals = np.sqrt(np.einsum("ij,ij->j", *[errors.numpy()] * 2))
        excess = residuals[:count] / np.maximum(TOLERANCE * values[:count], floor)
        if excess.max() <= 1:
            return values[:count], block[:, :count].numpy()
        done = int(np.argmax(excess > 1))
        least_work = work + sharpen.plan(values, done, count, float(excess.max())) * width
        if width + 1 < nodes <= WHOLE_SPAN_NODES and least_work > WHOLE_SPAN_WORK * nodes**3:
            width, block = nodes - 1, _random_block(nodes, nodes - 1)
            continue
        if least_work > MAX_WORK:
            raise ValueError(
                f"{count} Laplacian eigenvectors of a component with {nodes:,} nodes need more "
                f"than the limit of {MAX_WORK:.0e} multiplications; lower count, or use "
                "random_walk_encoding"
            )
        work += (sharpen.work + 16 * nodes * width) * width
        known = torch.cat([first, block[:, :done]], dim=1)
        block[:, done:] = sharpen(block[:, done:], values[done:], errors[:, done:], known)


def _random_block(nodes: int, width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).random((nodes, width))) - 0.5


class _Product:
    """The matrix, as `recurrence.recur` multiplies blocks by it."""

    def __init__(self, matrix: csr_array) -> None:
        index = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
        self.rows, values = Adjacency(*map(torch.from_numpy, index)), torch.from_numpy(matrix.data)
        self.values = {dtype: values.to(dtype) for dtype in (torch.float32, torch.float64)}
        self.work = matrix.nnz + 4 * matrix.shape[0]
        self.spans = count_spans(self.rows, matrix.nnz, COLUMNS) if self.work > SHARED_WORK else 1

    def recur(self, scale: float, shift: float, current: Tensor, *others: Any) -> None:
        launch = recurrence.Layout(current.dtype), self.spans, current.shape[1] // COLUMNS
        terms = self.values[current.dtype], scale, shift, current, *others
        recurrence.recur(*launch, self.rows, *terms)


def _padded(block: Tensor) -> Tensor:
    extra = -block.shape[1] % COLUMNS
    return (pad(block, (0, extra)) if extra else block).contiguous()


def _best_in_span(product: _Product, null: Tensor, block: Tensor) -> tuple[Any, Tensor, Tensor]:
    """Rayleigh–Ritz: the estimates λ of the eigenvalues, their vectors v, and the errors Lv − λv.

    Dense algebra goes through PyTorch, since NumPy's and SciPy's threads spin while ours work.
    """
    block, whitening = _independent(null, block)
    image = torch.zeros_like(wide := _padded(block))
    product.recur(-1.0, 1.0, wide, image, None, None, 0)
    image = image[:, : block.shape[1]]
    values, rotation = torch.linalg.eigh(whitening.T @ (block.T @ image) @ whitening)
    rotation = whitening @ rotation
    vectors = block @ rotation
    errors = torch.mm(image, rotation, out=block).addcmul_(vectors, values, value=-1)
    return values.numpy(), vectors, errors


def _independent(null: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    """The block's span without `null`, as two factors whose product is orthonormal.

    A Cholesky factor of the Gram matrix is quick, but loses as many digits as that matrix's
    condition number has. Taking it twice wins them back, and Householder's QR is the last resort.
    """
    identity = torch.eye(block.shape[1], dtype=block.dtype, device=block.device)
    for _ in range(2):
        _remove(null, block)
        gram = block.T @ block
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        if failed:
            break
        inverse = torch.linalg.solve_triangular(factor, identity, upper=True)
        if gram.diagonal() @ inverse.square().sum(1) < MAX_CONDITION:
            return block, inverse
        block = block @ inverse
    return torch.linalg.qr(torch.cat([null, block], dim=1)).Q[:, 1:].contiguous(), identity


def _remove(known: Tensor, block: Tensor) -> None:
    """Take from the block its parts along the known vectors."""
    block.addmm_(known, known.T @ block, alpha=-1)


@kernel
def _factor_fits(offsets: Any, neighbours: Any, limit: int) -> bool:
    """Whether a symmetric matrix's Cholesky factor has at most `limit` entries off its diagonal.

    A row of the factor holds the elimination tree's paths from the entries of the matrix's row.
    """
    nodes = len(offsets) - 1
    parent, last_row = np.full(nodes, -1), np.full(nodes, -1)
    for row in range(nodes):
        for edge in range(offsets[row], offsets[row + 1]):
            column = np.int64(neighbours[edge])
            while column < row and last_row[column] != row:
                last_row[column] = row
                limit -= 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]
        if limit < 0:
            return False
    return True


class _Inverse:
    """Applies (L − σ)⁻¹. The shift σ creeps up on the wanted eigenvalues, to pull them apart."""

    SOLVES, BISECTIONS = 4, 6

    def __init__(self, matrix: csr_array) -> None:
        self.matrix, self.shift = matrix.tocsc(), -FLOOR
        self.factor = self._factorise(self.shift)

    def _factorise(self, shift: float) -> Any:
        shifted = (1 - shift) * eye_array(self.matrix.shape[0], format="csc") - self.matrix
        try:
            options = {"SymmetricMode": True}
            return splu(shifted, "NATURAL", diag_pivot_thresh=0, panel_size=1, options=options)
        except RuntimeError as error:
            if "singular" not in str(error) or shift < 0:
                raise
            return None  # the shift hit an eigenvalue

    def plan(self, values: np.ndarray, done: int, count: int, excess: float) -> float:
        """Prepare a round, and return the fewest multiplications per vector still to come."""
        high = values[done]
        for _ in range(self.BISECTIONS):
            if high - self.shift <= max(values[-1] - values[done], 1e-9):
                break
            middle = (self.shift + high) / 2
            factor = self._factorise(middle)
            # Negative pivots count the eigenvalues below the shift, which must all be known.
            if factor is not None and np.count_nonzero(factor.U.diagonal() < 0) <= 1 + done:
                self.factor, self.shift = factor, middle
            else:
                high = middle
        self.work = 4 * self.SOLVES * self.factor.nnz
        return self.work

    def __call__(self, block: Tensor, values: np.ndarray, errors: Tensor, known: Tensor) -> Tensor:
        for _ in range(self.SOLVES):
            # MKL's rounding can depend on alignment, which is fixed only in PyTorch's own copies.
            block = torch.from_numpy(self.factor.solve(block.numpy())).clone()
            _remove(known, block)
        return block


class _Polynomial:
    """Applies the Chebyshev polynomial T that is small from a cut up to 2, and grows below it.

    T(L) v is T(λ) v plus a correction in proportion to the error Lv − λv. Only the correction goes
    through the recurrence, so float32 serves however small the error has become.
    """

    def __init__(self, product: _Product) -> None:
        self.product, self.degree = product, 8

    def plan(self, values: np.ndarray, done: int, count: int, excess: float) -> float:
        """Prepare a round, and return the fewest multiplications per vector still to come."""
        last, top = values[count - 1], min(values[-1], 1.9)
        needed = np.log(4 * excess) / _growth(last, top)
        self.degree = int(min(2 * self.degree, needed + 1, MAX_GROWTH / _growth(values[done], top)))
        self.degree = max(self.degree, 4)
        # An eigenvalue repeated more often than the block is wide leaves no gap to cut at.
        self.cut = min(max(top, last + 4 / self.degree**2), 1.9)
        self.work = self.degree * self.product.work
        return max(self.degree, np.log(excess) / _growth(0, top)) * self.product.work

    def __call__(self, block: Tensor, values: np.ndarray, errors: Tensor, known: Tensor) -> Tensor:
        scale, shift = 2 / (2 - self.cut), self.cut / (2 - self.cut)
        dtype = torch.float32 if self.cut > SINGLE_PRECISION_CUT else torch.float64
        angles = np.arccosh(scale * (1 - values) + shift + 0j)
        gains = torch.from_numpy(np.cosh(np.arange(self.degree + 1)[:, None] * angles).real)
        push, strengths = _padded(errors.to(dtype)), _padded((-2 * scale * gains).to(dtype))
        previous, current, known = torch.zeros_like(push), -scale * push, known.to(dtype)
        # Rounding brings back a trace of the known vectors, which grow fastest of all.
        period = max(int(MAX_GROWTH / _growth(0, self.cut)), 1)
        for step in range(1, self.degree):
            self.product.recur(2 * scale, 2 * shift, current, previous, push, strengths, step)
            previous, current = current, previous
            if step % period == 0:
                _remove(known, previous)
                _remove(known, current)
        return block.mul_(gains[-1]).add_(current[:, : len(values)].double())


def _growth(value: float, cut: float) -> float:
    """The logarithm of the factor by which each degree favours an eigenvalue below the cut."""
    return float(np.arccosh(1 + max(2 * (cut - value) / (2 - cut), 1e-14)))
